"""The one table of llama.cpp's flags.

A flag has a row if we act on it, or if a setting that gives it could be misread: a short spelling, a switch, or a
variable that is not named after its flag. A setting is a key and a value, from a preset, a config.ini or a variable.

The table also classes each flag by what it does to memory. It is COUNTED, or UNSIZED, or else changes nothing that
matters. A flag that the table lacks is treated as UNSIZED, since a new flag can multiply the memory.

A flag's name never comes from a build, because stored launches use the names as keys: a changed name would make an
unchanged entry look changed.
"""

import enum
import re
from functools import cache

from msgspec import Struct

from orchestrator.engines.flags import Flags

TRUE_WORDS = ("on", "enabled", "true", "1")
FALSE_WORDS = ("off", "disabled", "false", "0")
# `compare` counts each group as one setting. These are patterns of names, so that they also hold flags with no row.
FLAG_GROUPS = {"speculative": r"spec|draft|^-md$", "reasoning": r"reasoning(?:-budget)?$|template-kwargs"}
_NUMBERS = re.compile(r"[-\d.,]+")


class Trait(enum.Flag):
    """A Trait is something that we know about a flag, and treat it differently for."""

    NONE = 0
    # It bears on memory, on access or on what the gate expects, so it counts even if only a setting gives it.
    COUNTED = enum.auto()
    UNSIZED = enum.auto()  # it changes memory in a way that only the engine's dry run can size
    # With it a request can read or write files, run commands, or make the server fetch other addresses.
    REACHES_OUT = enum.auto()
    WEIGHTS = enum.auto()  # it names a file that we locate and size
    DOWNLOADS = enum.auto()  # it makes the server fetch weights by itself
    FILE = enum.auto()  # it names some other file that the server reads
    ADAPTER = enum.auto()  # it names adapters, as FILE or FILE:SCALE with commas between them
    FOLDER_OR_OUTPUT = enum.auto()  # it names a path that need not be an existing file
    NEEDS_FOLDER = enum.auto()  # it names a folder without which the server does not start
    EXTENDS_CONTEXT = enum.auto()  # with it a request may be longer than the model's own context
    NO_DRY_RUN = enum.auto()  # the dry run sets it by itself, or would be disturbed by it
    NOT_TUNING = enum.auto()  # it does not shape a run, so `Launch.tuning` leaves it out
    VARIABLE_LOSES = enum.auto()  # its variable loses to flags that we always pass, so `import` makes a flag of it
    OWN_NAMES = enum.auto()  # each of its spellings is a name of its own, as stored launches have recorded it


class FlagRow(Struct, frozen=True):
    """A FlagRow is all that we know about one flag."""

    spellings: str  # with spaces between them; the first is the flag's name
    takes_value: bool
    traits: Trait = Trait.NONE
    opposites: str = ""  # the spellings that undo a switch
    shares_name: str = ""  # the name of another flag that sets the same thing
    variable: str = ""  # after LLAMA_ARG_; needed if no spelling gives it, and for `Trait.VARIABLE_LOSES`
    for_drafter: str = ""  # the flag that sets this for a draft model, which takes nothing from this one
    meaning: str | None = None  # for a card, with {} for the value. "" needs no mention
    instead: str = ""  # what to write for a build that lacks this flag
    instead_of_opposite: str = ""

    @property
    def name(self) -> str:
        return self.shares_name or self.spellings.split()[0]

    @property
    def all_spellings(self) -> list[str]:
        return [*self.spellings.split(), *self.opposites.split()]

    def is_opposite(self, spelling: str) -> bool:
        return spelling in self.opposites.split()

    def synonyms_of(self, spelling: str) -> list[str]:
        """Return the spellings that mean the same as this one, which is among them."""
        if self.is_opposite(spelling):
            return self.opposites.split()
        return self.spellings.split()

    def opposite_of(self, spelling: str) -> str | None:
        """Return the first long spelling that undoes this one, or None if the flag cannot be undone."""
        synonyms = self.synonyms_of(spelling)
        for other in self.all_spellings:
            if other.startswith("--") and other not in synonyms:
                return other
        return None


_VALUE = True
_SWITCH = False
_COUNTED = Trait.COUNTED
_UNSIZED = Trait.UNSIZED
_FILE = Trait.FILE
_OWN_NAMES = Trait.OWN_NAMES
_REACHES_OUT = Trait.COUNTED | Trait.REACHES_OUT
_FOLDER = Trait.FOLDER_OR_OUTPUT | Trait.NEEDS_FOLDER

TABLE = (
    # The weights
    FlagRow(
        "-m --model",
        _VALUE,
        Trait.WEIGHTS | Trait.NO_DRY_RUN | Trait.NOT_TUNING | Trait.VARIABLE_LOSES,
        variable="MODEL",
    ),
    FlagRow("--hf-repo -hf -hfr", _VALUE, _COUNTED | Trait.DOWNLOADS | Trait.VARIABLE_LOSES, variable="HF_REPO"),
    FlagRow("--hf-file -hff", _VALUE, Trait.VARIABLE_LOSES, variable="HF_FILE"),
    FlagRow("--model-url -mu", _VALUE, _COUNTED | Trait.DOWNLOADS | Trait.VARIABLE_LOSES, variable="MODEL_URL"),
    FlagRow("--hf-token -hft", _VALUE),
    FlagRow("--docker-repo -dr", _VALUE, _UNSIZED | _OWN_NAMES),
    FlagRow("--offline", _SWITCH),
    FlagRow("--check-tensors", _SWITCH),
    FlagRow("--override-kv", _VALUE, _UNSIZED | Trait.EXTENDS_CONTEXT),
    FlagRow("--load-mode -lm", _VALUE, _COUNTED | Trait.NO_DRY_RUN, instead="--no-mmap"),
    FlagRow(
        "--mmap",
        _SWITCH,
        opposites="--no-mmap",
        shares_name="--load-mode",
        instead="--load-mode mmap",
        instead_of_opposite="--load-mode none",
    ),
    FlagRow("--mlock", _SWITCH, _COUNTED | Trait.NO_DRY_RUN, instead="--load-mode mlock"),
    FlagRow(
        "--direct-io -dio", _SWITCH, _COUNTED | _OWN_NAMES, opposites="--no-direct-io -ndio", instead="--load-mode dio"
    ),
    FlagRow("--lazy-mode -lzm", _VALUE, _COUNTED | _OWN_NAMES),
    FlagRow("--repack", _SWITCH, _OWN_NAMES, opposites="--no-repack -nr"),
    FlagRow("--warmup", _SWITCH, _OWN_NAMES, opposites="--no-warmup"),
    # Projectors, adapters and vocoders
    FlagRow("--mmproj -mm", _VALUE, _COUNTED | Trait.WEIGHTS),
    FlagRow("--mmproj-url -mmu", _VALUE, _COUNTED | Trait.DOWNLOADS),
    FlagRow("--mmproj-auto", _SWITCH, opposites="--no-mmproj --no-mmproj-auto"),
    FlagRow("--no-mmproj-offload", _SWITCH, _COUNTED, opposites="--mmproj-offload"),
    FlagRow("--mmproj-device -mmdev", _VALUE, _COUNTED | _OWN_NAMES, variable="MTMD_BACKEND_DEVICE"),
    FlagRow("--image-min-tokens", _VALUE, _COUNTED),
    FlagRow("--image-max-tokens", _VALUE, _COUNTED),
    FlagRow("--mtmd-batch-max-tokens", _VALUE, _COUNTED),
    FlagRow("--lora", _VALUE, _COUNTED | Trait.ADAPTER),
    FlagRow("--lora-scaled", _VALUE, _COUNTED | Trait.ADAPTER),
    FlagRow("--lora-init-without-apply", _SWITCH),
    FlagRow("--control-vector", _VALUE, _COUNTED | Trait.ADAPTER),
    FlagRow("--control-vector-scaled", _VALUE, _COUNTED | Trait.ADAPTER),
    FlagRow("--model-vocoder -mv", _VALUE, _FILE | _OWN_NAMES),
    FlagRow("--hf-repo-v -hfv -hfrv", _VALUE, _UNSIZED | _OWN_NAMES),
    FlagRow("--hf-file-v -hffv", _VALUE, _OWN_NAMES),
    FlagRow("--tts-use-guide-tokens", _SWITCH),
    # The server
    FlagRow("--host", _VALUE, Trait.VARIABLE_LOSES, variable="HOST"),
    FlagRow("--port", _VALUE, Trait.VARIABLE_LOSES, variable="PORT"),
    FlagRow("--reuse-port", _SWITCH),
    FlagRow("--alias -a", _VALUE, Trait.NOT_TUNING | Trait.VARIABLE_LOSES, variable="ALIAS"),
    FlagRow("--timeout -to", _VALUE, _OWN_NAMES),
    FlagRow("--embeddings --embedding", _SWITCH),
    FlagRow("--reranking --rerank", _SWITCH),
    FlagRow("--metrics", _SWITCH, variable="ENDPOINT_METRICS"),
    FlagRow("--props", _SWITCH, variable="ENDPOINT_PROPS"),
    FlagRow("--slots", _SWITCH, _OWN_NAMES, opposites="--no-slots", variable="ENDPOINT_SLOTS"),
    FlagRow("--ui --webui", _SWITCH, _OWN_NAMES, opposites="--no-ui --no-webui"),
    FlagRow("--ui-config-file --webui-config-file", _VALUE, _FILE | _OWN_NAMES),
    FlagRow("--ssl-key-file", _VALUE, _FILE),
    FlagRow("--ssl-cert-file", _VALUE, _FILE),
    FlagRow("--models-autoload", _SWITCH, _OWN_NAMES, opposites="--no-models-autoload"),
    FlagRow("--cache-list -cl", _SWITCH, _OWN_NAMES),
    # What a request or a web page can reach
    FlagRow("--cors-origins", _VALUE, _COUNTED | Trait.NOT_TUNING),
    FlagRow("--cors-credentials", _SWITCH, _OWN_NAMES, opposites="--no-cors-credentials"),
    FlagRow("--tools", _VALUE, _REACHES_OUT),
    FlagRow("--agent -ag", _SWITCH, _REACHES_OUT | _OWN_NAMES, opposites="--no-agent -no-ag"),
    FlagRow("--mcp-servers-config", _VALUE, _REACHES_OUT | _FILE),
    FlagRow("--mcp-servers-json", _VALUE, _REACHES_OUT),
    FlagRow(
        "--ui-mcp-proxy --webui-mcp-proxy",
        _SWITCH,
        _REACHES_OUT | _OWN_NAMES,
        opposites="--no-ui-mcp-proxy --no-webui-mcp-proxy",
    ),
    FlagRow("--path", _VALUE, _REACHES_OUT | _FOLDER, variable="STATIC_PATH"),
    FlagRow("--media-path", _VALUE, _REACHES_OUT | _FOLDER),
    FlagRow("--slot-save-path", _VALUE, _REACHES_OUT | _FOLDER),
    # The chat template and thinking
    FlagRow("--jinja", _SWITCH, Trait.VARIABLE_LOSES, opposites="--no-jinja", variable="JINJA", meaning=""),
    FlagRow("--chat-template-file", _VALUE, _FILE, meaning="the chat template {}"),
    FlagRow("--skip-chat-parsing", _SWITCH, _OWN_NAMES, opposites="--no-skip-chat-parsing"),
    FlagRow("--prefill-assistant", _SWITCH, _OWN_NAMES, opposites="--no-prefill-assistant"),
    FlagRow("--reasoning -rea", _VALUE, meaning="thinking {}", instead="--reasoning-budget 0"),
    FlagRow("--reasoning-format", _VALUE, variable="THINK"),
    FlagRow("--reasoning-budget", _VALUE, variable="THINK_BUDGET", meaning="a thinking budget of {} tokens"),
    FlagRow("--reasoning-budget-message", _VALUE, variable="THINK_BUDGET_MESSAGE"),
    FlagRow("--reasoning-preserve", _SWITCH, _OWN_NAMES, opposites="--no-reasoning-preserve"),
    # The context and its caches
    FlagRow(
        "-c --ctx-size",
        _VALUE,
        _COUNTED | Trait.NO_DRY_RUN,
        for_drafter="--ctx-size-draft",
        meaning="a context of {} tokens",
    ),
    FlagRow("-np --parallel", _VALUE, _COUNTED | Trait.NO_DRY_RUN, variable="N_PARALLEL", meaning="parallel slots: {}"),
    FlagRow("-b --batch-size", _VALUE, _COUNTED, variable="BATCH", meaning="a batch of {} tokens"),
    FlagRow(
        "-ub --ubatch-size",
        _VALUE,
        _COUNTED,
        variable="UBATCH",
        for_drafter="--spec-draft-n-ubatch",
        meaning="a micro-batch of {} tokens",
    ),
    FlagRow("--cont-batching -cb", _SWITCH, _OWN_NAMES, opposites="--no-cont-batching -nocb"),
    FlagRow("-fa --flash-attn", _VALUE, _COUNTED, meaning="flash attention {}"),
    FlagRow("-ctk --cache-type-k", _VALUE, _COUNTED, for_drafter="-ctkd", meaning="K cache in {}"),
    FlagRow("-ctv --cache-type-v", _VALUE, _COUNTED, for_drafter="-ctvd", meaning="V cache in {}"),
    FlagRow("-kvu --kv-unified", _SWITCH, _COUNTED, opposites="-no-kvu --no-kv-unified"),
    FlagRow("--kv-unified-per-slot", _VALUE, _COUNTED, meaning="up to {} tokens for each slot"),
    FlagRow("--swa-full", _SWITCH, _COUNTED),
    FlagRow("--defrag-thold -dt", _VALUE, _OWN_NAMES),
    FlagRow("--context-shift", _SWITCH, _OWN_NAMES, opposites="--no-context-shift"),
    FlagRow("--rope-scaling", _VALUE, variable="ROPE_SCALING_TYPE"),
    FlagRow("--rope-scale", _VALUE, Trait.EXTENDS_CONTEXT),
    FlagRow("--rope-freq-scale", _VALUE, Trait.EXTENDS_CONTEXT),
    FlagRow("--cache-ram -cram", _VALUE, _COUNTED, meaning="{} MiB of host prompt cache"),
    FlagRow("--cache-prompt", _SWITCH, _COUNTED | _OWN_NAMES, opposites="--no-cache-prompt"),
    FlagRow("--cache-idle-slots", _SWITCH, _COUNTED | _OWN_NAMES, opposites="--no-cache-idle-slots"),
    FlagRow("--slot-prompt-similarity -sps", _VALUE, _OWN_NAMES),
    FlagRow("--ctx-checkpoints -ctxcp --swa-checkpoints", _VALUE, _COUNTED),
    FlagRow("--checkpoint-every-n-tokens -cpent", _VALUE, _OWN_NAMES, variable="CHECKPOINT_EVERY_NT"),
    FlagRow("--checkpoint-min-step -cms", _VALUE, _OWN_NAMES, variable="CHECKPOINT_MIN_SPACING_NT"),
    # Devices
    FlagRow(
        "-ngl --gpu-layers --n-gpu-layers", _VALUE, _COUNTED, for_drafter="-ngld", meaning="up to {} layers on the GPU"
    ),
    FlagRow("-dev --device", _VALUE, _COUNTED, for_drafter="-devd"),
    FlagRow("-sm --split-mode", _VALUE, _COUNTED),
    FlagRow("-ts --tensor-split", _VALUE, _COUNTED),
    FlagRow("-mg --main-gpu", _VALUE, _COUNTED),
    FlagRow("--rpc", _VALUE, _COUNTED),
    FlagRow("-ot --override-tensor", _VALUE, _COUNTED, for_drafter="-otd"),
    FlagRow("-cmoe --cpu-moe", _SWITCH, _COUNTED, for_drafter="-cmoed", meaning="all experts on the CPU"),
    FlagRow(
        "-ncmoe --n-cpu-moe", _VALUE, _COUNTED, for_drafter="-ncmoed", meaning="the experts of {} layers on the CPU"
    ),
    FlagRow("--n-cpu-ffn -ncffn", _VALUE, _COUNTED | _OWN_NAMES),
    FlagRow("--moe-cache-mib", _VALUE, _COUNTED, meaning="{} MiB of expert cache on the GPU"),
    FlagRow("-nkvo --no-kv-offload", _SWITCH, _COUNTED, opposites="-kvo --kv-offload"),
    FlagRow("--op-offload", _SWITCH, _OWN_NAMES, opposites="--no-op-offload"),
    FlagRow("--no-host", _SWITCH),
    FlagRow("--fit -fit", _VALUE, Trait.NO_DRY_RUN | Trait.VARIABLE_LOSES, variable="FIT", meaning=""),
    FlagRow("--fit-ctx -fitc", _VALUE, _OWN_NAMES),
    FlagRow("--fit-target -fitt", _VALUE, _OWN_NAMES),
    # Threads
    FlagRow("--threads -t", _VALUE, meaning="CPU threads: {}"),
    FlagRow("--threads-batch -tb", _VALUE, _OWN_NAMES),
    FlagRow("--cpu-mask -C", _VALUE, _OWN_NAMES),
    FlagRow("--cpu-mask-batch -Cb", _VALUE, _OWN_NAMES),
    FlagRow("--cpu-range -Cr", _VALUE, _OWN_NAMES),
    FlagRow("--cpu-range-batch -Crb", _VALUE, _OWN_NAMES),
    # Speculation
    FlagRow("--spec-type", _VALUE, _COUNTED, meaning="speculation by {}"),
    FlagRow("--spec-default", _SWITCH),
    FlagRow(
        "-md --model-draft --spec-draft-model",
        _VALUE,
        _COUNTED | Trait.WEIGHTS | Trait.NO_DRY_RUN,
        meaning="the drafter {}",
    ),
    FlagRow(
        "--hf-repo-draft -hfd -hfrd --spec-draft-hf", _VALUE, _COUNTED | Trait.DOWNLOADS, variable="SPEC_DRAFT_HF_REPO"
    ),
    FlagRow("--spec-draft-n-max", _VALUE, _COUNTED, meaning="drafts of up to {} tokens"),
    FlagRow("--draft-max --draft --draft-n", _VALUE, _OWN_NAMES, instead="--spec-draft-n-max"),
    FlagRow("--draft-min --draft-n-min", _VALUE, _OWN_NAMES, instead="--spec-draft-n-min"),
    FlagRow("--spec-draft-n-ubatch", _VALUE, _COUNTED),
    FlagRow("--ctx-size-draft -cd", _VALUE, _COUNTED | _OWN_NAMES),
    FlagRow("--spec-draft-backend-sampling", _SWITCH, _OWN_NAMES, opposites="--no-spec-draft-backend-sampling"),
    FlagRow(
        "-ctkd --spec-draft-type-k --cache-type-k-draft --spec-draft-cache-type-k",
        _VALUE,
        _COUNTED,
        variable="SPEC_DRAFT_CACHE_TYPE_K",
    ),
    FlagRow(
        "-ctvd --spec-draft-type-v --cache-type-v-draft --spec-draft-cache-type-v",
        _VALUE,
        _COUNTED,
        variable="SPEC_DRAFT_CACHE_TYPE_V",
    ),
    FlagRow("-ngld --spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft", _VALUE, _COUNTED),
    FlagRow("-devd --spec-draft-device --device-draft", _VALUE, _COUNTED),
    FlagRow("-otd --spec-draft-override-tensor --override-tensor-draft", _VALUE, _COUNTED),
    FlagRow("-cmoed --spec-draft-cpu-moe --cpu-moe-draft", _SWITCH, _COUNTED),
    FlagRow("-ncmoed --spec-draft-n-cpu-moe --spec-draft-ncmoe --n-cpu-moe-draft", _VALUE, _COUNTED),
    FlagRow("--spec-draft-threads -td --threads-draft", _VALUE, _OWN_NAMES),
    FlagRow("--spec-draft-threads-batch -tbd --threads-batch-draft", _VALUE, _OWN_NAMES),
    FlagRow("--spec-draft-cpu-mask -Cd --cpu-mask-draft", _VALUE, _OWN_NAMES),
    FlagRow("--spec-draft-cpu-mask-batch -Cbd --cpu-mask-batch-draft", _VALUE, _OWN_NAMES),
    FlagRow("--spec-draft-cpu-range -Crd --cpu-range-draft", _VALUE, _OWN_NAMES),
    FlagRow("--lookup-cache-static -lcs", _VALUE, _FILE | _OWN_NAMES),
    FlagRow("--lookup-cache-dynamic -lcd", _VALUE, _FILE | Trait.FOLDER_OR_OUTPUT | _OWN_NAMES),
    # Sampling and replies
    FlagRow("--temp --temperature", _VALUE, meaning="temperature {}"),
    FlagRow("--seed -s", _VALUE, _OWN_NAMES),
    FlagRow("--predict -n --n-predict", _VALUE, _OWN_NAMES),
    FlagRow("--logit-bias -l", _VALUE, _OWN_NAMES),
    FlagRow("--json-schema -j", _VALUE, _OWN_NAMES),
    FlagRow("--json-schema-file -jf", _VALUE, _FILE | _OWN_NAMES),
    FlagRow("--grammar-file", _VALUE, _FILE),
    FlagRow("--reverse-prompt -r", _VALUE, _OWN_NAMES),
    FlagRow("--backend-sampling -bs", _SWITCH, _COUNTED | _OWN_NAMES),
    FlagRow("--special -sp", _SWITCH, _OWN_NAMES),
    FlagRow("--escape -e", _SWITCH, _OWN_NAMES, opposites="--no-escape"),
    FlagRow("--ignore-eos", _SWITCH),
    FlagRow("--spm-infill", _SWITCH),
    # The log
    FlagRow("-lv --verbosity --log-verbosity", _VALUE, Trait.NO_DRY_RUN | Trait.NOT_TUNING),
    FlagRow("-v --verbose --log-verbose", _SWITCH, shares_name="-lv"),
    FlagRow("--log-file", _VALUE, Trait.FOLDER_OR_OUTPUT | Trait.NO_DRY_RUN),
    FlagRow("--log-disable", _SWITCH, Trait.NO_DRY_RUN),
    FlagRow("--log-jsonl", _SWITCH, Trait.NO_DRY_RUN | _OWN_NAMES, opposites="--no-log-jsonl"),
    FlagRow("--log-prompts-dir", _VALUE, Trait.FOLDER_OR_OUTPUT),
    FlagRow("--log-colors", _VALUE),
    FlagRow("--log-prefix", _SWITCH, _OWN_NAMES, opposites="--no-log-prefix"),
    FlagRow("--log-timestamps", _SWITCH, _OWN_NAMES, opposites="--no-log-timestamps"),
    FlagRow("--perf", _SWITCH, _OWN_NAMES, opposites="--no-perf"),
)

# These flags need no row. Each names no file, and changes memory by a few MiB at most.
_WITHOUT_EFFECT = re.compile(
    r"""-h | --(?:
        help | usage | version | license | completion-bash | list-devices | keep | numa | threads-http | tags
      | (?:spec-draft-)?(?:cpu-strict|prio|poll)(?:-batch)?(?:-draft)?
      | rope-freq-base | yarn-(?:orig-ctx|ext-factor|attn-factor|beta-slow|beta-fast) | control-vector-layer-range
      | samplers | sampl(?:er|ing)-seq | top-(?:k|p|n-?sigma) | min-p | typical(?:-p)? | xtc-(?:probability|threshold)
      | repeat-last-n | (?:repeat|presence|frequency)-penalty | dry-[\w-]+ | adaptive-(?:target|decay)
      | dynatemp-(?:range|exp) | mirostat(?:-lr|-ent)? | grammar
      | (?:spec-)?draft-p-(?:split|min) | spec-draft-(?:n-min|sampling) | spec-synth-(?:len|rates) | spec-ngram-[\w-]+
      | pooling | embd-normalize | video-(?:fps|timestamp-interval|ffmpeg-dir)
      | api-prefix | api-key(?:-file)? | cors-(?:methods|headers) | (?:web)?ui-config | tools-runtime
      | sse-ping-interval | sleep-idle-seconds | cache-reuse | chat-template(?:-kwargs)? | reasoning-effort
      | models-(?:dir|preset|max)
    )""",
    re.VERBOSE,
)
# Each of these switches loads a model of its own choice.
_MODEL_PRESETS = re.compile(r"--(?:embd|fim|gpt-oss|vision|tts)-[\w.-]*(?:default|spec)")

FLAG_MEANINGS = {row.name: row.meaning for row in TABLE if row.meaning is not None}
DRAFTERS_FLAGS = {row.for_drafter: row.name for row in TABLE if row.for_drafter}  # -ctkd is the drafter's -ctk
ROWS_BY_VARIABLE = {row.variable: row for row in TABLE if row.variable}


def row_of(flag: str) -> FlagRow | None:
    """Return the table's row for any spelling of a flag, or None if the flag has no row."""
    return _rows_by_spelling().get(with_dashes(flag))


def canonical(flag: str) -> str:
    """Return the name of a flag, given any of its spellings."""
    row = row_of(flag)
    if row is None or Trait.OWN_NAMES in row.traits:
        return with_dashes(flag)
    return row.name


def one_name(flag: str) -> str:
    """Return the same name for every spelling of a flag, where `canonical` may keep them apart for stored launches."""
    row = row_of(flag)
    if row is None or row.is_opposite(with_dashes(flag)):
        return canonical(flag)
    return row.name


def is_classed(flag: str) -> bool:
    """Return True if we have decided what this flag does to memory."""
    flag = with_dashes(flag)
    return bool(row_of(flag) or _WITHOUT_EFFECT.fullmatch(flag) or _MODEL_PRESETS.fullmatch(flag))


def is_unsized(flag: str) -> bool:
    """Return True if the formula cannot tell what this flag does to memory."""
    if row := row_of(flag):
        return Trait.UNSIZED in row.traits
    return not _WITHOUT_EFFECT.fullmatch(with_dashes(flag))


def may_name_a_file(name: str, value: str) -> bool:
    """Return True if a flag's value may be a file, other than the weights, that the server reads."""
    if is_classed(name):
        return name in names_with(Trait.FILE) or name in names_with(Trait.ADAPTER)
    return not (_NUMBERS.fullmatch(value) or value in (*TRUE_WORDS, *FALSE_WORDS))


@cache
def names_with(trait: Trait) -> tuple[str, ...]:
    """Return the names of the flags that have a trait. An opposite that has a name of its own is not among them."""
    names: list[str] = []
    for row in TABLE:
        if trait in row.traits:
            names += map(canonical, row.spellings.split())
    return tuple(dict.fromkeys(names))


def is_on(flags: Flags, name: str) -> bool:
    """Return True if a switch is given, and the last of its spellings does not undo it."""
    flag = flags.find(name)
    if flag is None:
        return False
    row = row_of(name)
    return row is None or not row.is_opposite(with_dashes(flag.words[0]))


def replacement_for(flag: str) -> str:
    """Return what to write in place of a flag for a build that lacks it, or "" if we know of nothing."""
    row = row_of(flag)
    if row is None:
        return ""
    if row.is_opposite(with_dashes(flag)):
        return row.instead_of_opposite
    return row.instead


def with_dashes(flag: str) -> str:
    """Return a flag as the engine reads it, which takes an underscore for a dash."""
    return flag.replace("_", "-")


@cache
def _rows_by_spelling() -> dict[str, FlagRow]:
    rows: dict[str, FlagRow] = {}
    for row in TABLE:
        rows |= dict.fromkeys(row.all_spellings, row)
    return rows
