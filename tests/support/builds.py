"""Run a test on b9222 and on the current llama.cpp."""

import pytest

from tests.support.project import CURRENT_BIN_DIR

BUILDS = ["b9222", pytest.param("current", marks=pytest.mark.current)]
ON_BOTH_BUILDS = pytest.mark.parametrize("build", BUILDS)


def use_build(project, build):
    if build == "current":
        project.engine("cpu", bin_dir=CURRENT_BIN_DIR)


def use_template(project, text, build="b9222"):
    """Give the `tiny` pair this template, and a context that holds any client's opening."""
    use_build(project, build)
    (project.path / "own.jinja").write_text(text)
    longer = ["--override-kv", "llama.context_length=int:32768"]
    project.model("tiny", chat_template_file="own.jinja", ctx_size=32768, n_parallel=1, extra_args=longer)
