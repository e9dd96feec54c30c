"""Commands as people paste them: in shells, with variables, and from Windows."""

import subprocess
from pathlib import Path

import pytest

from orchestrator.configs.commands import server_command_of
from orchestrator.configs.original import Original
from orchestrator.configs.shell import shell_words
from orchestrator.errors import BadInput
from tests.support.project import reference

VARIABLES = {"HOME": "/home/a b", "ARGS": " -c  9 ", "EMPTY": "", "SYNTAX": "x; 'y' $(z) \\"}


def command_of(text):
    return server_command_of(Original(name="m", words=shell_words(text, VARIABLES), inherited=VARIABLES), Path("/here"))


@pytest.mark.parametrize(
    "arguments",
    [
        '$HOME/x "$HOME"/x "${HOME}x" \'$HOME\' \\$HOME "\\$HOME"',
        'a$ARGS"b" "$ARGS" $EMPTY "$EMPTY" x$EMPTY',
        '$SYNTAX "$SYNTAX" ~/a "~/b" c~/d',
        '${NO:-1} ${EMPTY:-2} "${EMPTY-3}" ${NO:-${ARGS}} ${ARGS:+-d $HOME} ${NO:+4} "${HOME:?unset}"',
        'a \\\n b "c\\\nd" "e\\.f" g\\ h "it\'s" i#j # k',
    ],
)
def test_the_words_are_those_that_a_real_shell_gives(arguments):
    script = f"printf '%s\\0' {arguments}"
    printed = subprocess.run(["/bin/sh", "-c", script], env=VARIABLES, capture_output=True, text=True, check=True)
    assert shell_words(arguments, VARIABLES) == printed.stdout.split("\0")[:-1]


@pytest.mark.parametrize(
    "wrapper",
    ["bash -lc", "sh -euc", "/bin/bash -e -o pipefail -c", "bash -euo pipefail -c", "env zsh --login -c", "sh -c --"],
)
def test_a_shell_with_more_flags_than_c(wrapper):
    command = command_of(f"{wrapper} 'exec llama-server -m \"$HOME/a.gguf\"'")
    assert command.arguments == ["-m", "/home/a b/a.gguf"]
    assert bool(command.notes) == (wrapper in ("bash -lc", "env zsh --login -c"))  # a profile is not read


def test_the_steps_before_a_command_are_followed():
    steps = "set -euo pipefail\ncd /srv && cd w; N=7\nexport A=$ARGS\n. /v/bin/activate\n"
    command = command_of(steps + "B=1 exec vllm serve ./m --seed $N\n# the end\n")
    assert (command.program, command.arguments) == ("/v/bin/vllm", ["./m", "--seed", "7"])
    assert (command.env, command.place_of("./m")) == ({"A": " -c  9 ", "B": "1"}, "/srv/w/m")


@pytest.mark.parametrize(
    "text",
    ["nohup {} > log 2>&1 &", "nohup {}", "{} &  # later\n", '{} &>>"$NO/a b.log" </dev/null', "{} >${{NO:-a b}} 2>e&"],
)
def test_a_command_for_the_background_is_taken_with_a_note(text):
    command = command_of(". /v/bin/activate; " + text.format("vllm serve '>' --seed 2"))
    assert (command.program, command.arguments) == ("/v/bin/vllm", [">", "--seed", "2"])
    (note,) = command.notes
    assert "we keep its log" in note


def test_a_shell_in_a_container_has_the_containers_variables_and_folders():
    run = "cd /srv && M=a.gguf docker run -e M -v ./w:/w img sh -c"
    command = command_of(f"{run} 'cd /w && llama-server -m $M'")
    assert (command.place_of(command.arguments[1]), command.container.arguments) == (
        "/srv/w/a.gguf",
        ["--workdir", "/w"],
    )
    with pytest.raises(BadInput, match="variable HOME"):
        command_of(f"{run} 'llama-server -m $HOME/a.gguf'")


@pytest.mark.parametrize(
    "text",
    [
        'llama-server.exe ^\r\n -m "%HOME%\\O\'Neil.gguf" ^ \r\n -c 9',
        "llama-server.exe ^ -m %HOME%\\O'Neil.gguf ^ -c 9",
        '& ".\\llama-server.exe" `\n -m "$env:HOME\\O\'Neil.gguf" `\n -c \'9\'',
    ],
)
def test_commands_for_cmd_and_powershell(text):
    assert command_of(text).arguments == ["-m", "/home/a b\\O'Neil.gguf", "-c", "9"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("llama-server -m $NO", "variable NO"),
        ("llama-server -m ${HOME%/*}", "only a shell"),
        ("llama-server -m `pwd`/a", "only a shell"),
        ("llama-server -m a | tee log", "only a shell"),
        ("llama-server -m a 2>&1 | tee log &", "only a shell"),
        ("llama-server -m a > >(tee log)", "only a shell"),
        ("llama-server -m a & llama-server -m b &", "only a shell"),
        ("llama-server -m <model> -c 9", "only a shell"),
        ("source settings.sh && llama-server -m a", "several commands"),
        ("set -a; A=1; llama-server -m a", "several commands"),
        ("llama-server -m a; llama-server -m b", "several commands"),
        ("bash -c llama-server -m a", "not known to be"),
        ("bash -e llama-server", "not known to be"),
        ("A=aaaaaaaa;" + "A=$A$A$A$A;" * 20 + "llama-server", "65,536"),
    ],
)
def test_what_only_running_it_could_tell_is_refused(text, reason):
    with pytest.raises(BadInput, match=reason):
        command_of(text)


@pytest.mark.parametrize(
    ("command", "kind"),
    [
        ("vllm serve o/m --task embed", "embedding"),
        ("vllm serve o/m --task=embedding", "embedding"),
        ("vllm serve o/m --task score", "rerank"),
        ("vllm serve o/m --runner=pooling", "embedding"),
        ("vllm serve o/m --convert embed", "embedding"),
        ("vllm serve o/reranker --runner pooling --convert classify", "rerank"),
        ("vllm serve o/m --runner generate", "chat"),
        ("llama-server -hf o/m --embedding --pooling rank", "rerank"),
        ("LLAMA_ARG_EMBEDDINGS=1 llama-server -hf o/m", "embedding"),
        ("LLAMA_ARG_EMBEDDINGS=0 llama-server -hf o/m", "chat"),
    ],
)
def test_the_kind_follows_the_task(project, command, kind):
    project.engine("cpu")
    project.run("add", "m", "--", command)
    assert project.entry("m").kind == kind
    assert "--task" not in " ".join(project.entry("m").extra_args)


def test_a_task_that_no_kind_has_is_refused(project):
    project.engine("cpu")
    assert "reward" in project.error("add", "m", "--", "vllm serve o/m --task reward", code=2)["message"]


@pytest.mark.parametrize("variable", ["LLAMA_ARG_API_PREFIX", "LLAMA_ARG_SSL_KEY_FILE", "LLAMA_ARG_SSL_CERT_FILE"])
def test_a_variable_that_hides_the_server_is_refused_as_its_flag_is(project, variable):
    project.engine("cpu")
    error = project.error("add", "m", "--", f"{variable}=/x llama-server -hf o/m", code=2)
    assert f"{variable}, and we watch a server by plain HTTP" in error["message"]
    service = f"{{image: llama.cpp, command: -hf o/m, environment: [{variable}=/x]}}"
    (project.path / "compose.yaml").write_text(f"services: {{m: {service}}}")
    (skipped,) = project.json("import", "compose.yaml", code=1)["skipped"]
    assert error["message"] in skipped["reason"]
    project.run("add", "m", "--", f"{variable}= llama-server -hf o/m")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("llama-server -fitt 2048 -ngl auto", "despite --fit-target and -ngl auto"),
        ("LLAMA_ARG_FIT_CTX=512 llama-server -ngl -1", "despite --fit-ctx and -ngl -1"),
        ("llama-server --path pub", "pub, which --path names, is not there"),
        ("llama-server --fit on --fit-target 2048 -ngl -1", None),
        ("llama-server --fit off -ngl auto --path .", None),
        ("LLAMA_ARG_N_GPU_LAYERS=auto llama-server -ngl 9", None),
    ],
)
def test_what_will_not_work_as_it_did_gets_a_note(project, command, words):
    project.engine("cpu")
    notes = project.json("add", "m", "--", f"{command} -hf o/m -c 512")["notes"]
    assert [words in note for note in notes] == ([True] if words else [])


def test_the_engines_own_fitting_is_kept_if_the_command_turns_it_on(project):
    project.engine("cpu")
    project.run("add", "m", "--", "llama-server -hf o/m --fit on -ngl -1")
    assert (project.entry("m").n_gpu_layers, project.entry("m").extra_args) == (None, ("--fit", "on", "-ngl", "-1"))


def test_the_reference_commands(project):
    project.engine("cpu")
    project.run("add", "home", "--", reference("imports/12-home-variable.txt").read_text())
    assert project.entry("home").engine_spec.mounts == (f"{Path.home()}/hub:/root/.cache/huggingface",)
    project.run("add", "caret", "--", reference("imports/13-caret.txt").read_text())
    assert (project.entry("caret").repo, project.entry("caret").ctx_size) == ("acme/tiny-GGUF", 4096)
