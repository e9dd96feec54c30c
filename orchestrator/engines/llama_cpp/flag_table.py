"""The one table of llama.cpp's flags, and what an installed build's --help adds to it.

A flag has a row if we act on it, or if a setting that gives it could be misread: a short spelling, a switch, or a
variable that is not named after its flag. A setting is a key and a value, from a preset, a config.ini or a variable.

Where a build is installed, its --help says how each flag is spelled and whether it takes a value, and the table
answers for what the help leaves out. A flag's name always comes from the table, because stored launches use the names
as keys: a changed name would make an unchanged entry look changed.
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

# A flag's line in --help starts with its spellings. One space after them begins a value, and more begin its meaning.
_HELP_SPELLINGS = re.compile(r"((?:--?\w[^\s,]*, +)*--?\w[^\s,]*)( \S)?")
_HELP_VARIABLE = re.compile(r"\(env: (\w+)\)")


class Trait(enum.Flag):
    """A Trait is something that we know about a flag, and treat it differently for."""

    NONE = 0
    # It bears on memory, on access or on what the gate expects, so it counts even if only a setting gives it.
    COUNTED = enum.auto()
    # With it a request can read or write files, run commands, or make the server fetch other addresses.
    REACHES_OUT = enum.auto()
    WEIGHTS = enum.auto()  # it names a file that we locate and size
    DOWNLOADS = enum.auto()  # it makes the server fetch weights by itself
    ADAPTER = enum.auto()  # it names adapters, as FILE or FILE:SCALE with commas between them
    FOLDER_OR_OUTPUT = enum.auto()  # it names a path that need not be an existing file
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
_OWN_NAMES = Trait.OWN_NAMES
_REACHES_OUT = Trait.COUNTED | Trait.REACHES_OUT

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
    FlagRow("--docker-repo -dr", _VALUE, _OWN_NAMES),
    FlagRow("--offline", _SWITCH),
    FlagRow("--check-tensors", _SWITCH),
    FlagRow("--override-kv", _VALUE, Trait.EXTENDS_CONTEXT),
    FlagRow("--load-mode -lm", _VALUE, Trait.NO_DRY_RUN, instead="--no-mmap"),
    FlagRow(
        "--mmap",
        _SWITCH,
        opposites="--no-mmap",
        shares_name="--load-mode",
        instead="--load-mode mmap",
        instead_of_opposite="--load-mode none",
    ),
    FlagRow("--mlock", _SWITCH, Trait.NO_DRY_RUN, instead="--load-mode mlock"),
    FlagRow("--direct-io -dio", _SWITCH, _OWN_NAMES, opposites="--no-direct-io -ndio", instead="--load-mode dio"),
    FlagRow("--repack", _SWITCH, _OWN_NAMES, opposites="--no-repack -nr"),
    FlagRow("--warmup", _SWITCH, _OWN_NAMES, opposites="--no-warmup"),
    # Projectors, adapters and vocoders
    FlagRow("--mmproj -mm", _VALUE, _COUNTED | Trait.WEIGHTS),
    FlagRow("--mmproj-url -mmu", _VALUE, _COUNTED | Trait.DOWNLOADS),
    FlagRow("--mmproj-auto", _SWITCH, opposites="--no-mmproj --no-mmproj-auto"),
    FlagRow("--no-mmproj-offload", _SWITCH, _COUNTED, opposites="--mmproj-offload"),
    FlagRow("--lora", _VALUE, _COUNTED | Trait.ADAPTER),
    FlagRow("--lora-scaled", _VALUE, _COUNTED | Trait.ADAPTER),
    FlagRow("--lora-init-without-apply", _SWITCH),
    FlagRow("--control-vector", _VALUE, _COUNTED | Trait.ADAPTER),
    FlagRow("--control-vector-scaled", _VALUE, _COUNTED | Trait.ADAPTER),
    FlagRow("--model-vocoder -mv", _VALUE, _OWN_NAMES),
    FlagRow("--hf-repo-v -hfv -hfrv", _VALUE, _OWN_NAMES),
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
    FlagRow("--ui", _SWITCH, _OWN_NAMES, opposites="--no-ui"),
    FlagRow("--webui", _SWITCH, _OWN_NAMES, opposites="--no-webui"),
    FlagRow("--models-autoload", _SWITCH, _OWN_NAMES, opposites="--no-models-autoload"),
    FlagRow("--cache-list -cl", _SWITCH, _OWN_NAMES),
    # What a request or a web page can reach
    FlagRow("--cors-origins", _VALUE, _COUNTED | Trait.NOT_TUNING),
    FlagRow("--tools", _VALUE, _REACHES_OUT),
    FlagRow("--agent -ag", _SWITCH, _REACHES_OUT | _OWN_NAMES),
    FlagRow("--mcp-servers-config", _VALUE, _REACHES_OUT),
    FlagRow("--mcp-servers-json", _VALUE, _REACHES_OUT),
    FlagRow("--ui-mcp-proxy", _SWITCH, _REACHES_OUT | _OWN_NAMES, opposites="--no-ui-mcp-proxy"),
    FlagRow("--webui-mcp-proxy", _SWITCH, _REACHES_OUT | _OWN_NAMES, opposites="--no-webui-mcp-proxy"),
    FlagRow("--path", _VALUE, _REACHES_OUT | Trait.FOLDER_OR_OUTPUT, variable="STATIC_PATH"),
    FlagRow("--media-path", _VALUE, _REACHES_OUT | Trait.FOLDER_OR_OUTPUT),
    FlagRow("--slot-save-path", _VALUE, _REACHES_OUT | Trait.FOLDER_OR_OUTPUT),
    # The chat template and thinking
    FlagRow("--jinja", _SWITCH, Trait.VARIABLE_LOSES, opposites="--no-jinja", variable="JINJA", meaning=""),
    FlagRow("--chat-template-file", _VALUE, meaning="the chat template {}"),
    FlagRow("--skip-chat-parsing", _SWITCH, _OWN_NAMES, opposites="--no-skip-chat-parsing"),
    FlagRow("--prefill-assistant", _SWITCH, _OWN_NAMES, opposites="--no-prefill-assistant"),
    FlagRow("--reasoning -rea", _VALUE, meaning="thinking {}", instead="--reasoning-budget 0"),
    FlagRow("--reasoning-format", _VALUE, variable="THINK"),
    FlagRow("--reasoning-budget", _VALUE, variable="THINK_BUDGET", meaning="a thinking budget of {} tokens"),
    FlagRow("--reasoning-budget-message", _VALUE, variable="THINK_BUDGET_MESSAGE"),
    FlagRow("--reasoning-preserve", _SWITCH, _OWN_NAMES, opposites="--no-reasoning-preserve"),
    # The context and its caches
    FlagRow("-c --ctx-size", _VALUE, _COUNTED | Trait.NO_DRY_RUN, meaning="a context of {} tokens"),
    FlagRow("-np --parallel", _VALUE, _COUNTED | Trait.NO_DRY_RUN, variable="N_PARALLEL", meaning="parallel slots: {}"),
    FlagRow("-b --batch-size", _VALUE, _COUNTED, variable="BATCH", meaning="a batch of {} tokens"),
    FlagRow("-ub --ubatch-size", _VALUE, _COUNTED, variable="UBATCH", meaning="a micro-batch of {} tokens"),
    FlagRow("--cont-batching -cb", _SWITCH, _OWN_NAMES, opposites="--no-cont-batching -nocb"),
    FlagRow("-fa --flash-attn", _VALUE, _COUNTED, meaning="flash attention {}"),
    FlagRow("-ctk --cache-type-k", _VALUE, _COUNTED, for_drafter="-ctkd", meaning="K cache in {}"),
    FlagRow("-ctv --cache-type-v", _VALUE, _COUNTED, for_drafter="-ctvd", meaning="V cache in {}"),
    FlagRow("-kvu --kv-unified", _SWITCH, _COUNTED, opposites="-no-kvu --no-kv-unified"),
    FlagRow("--swa-full", _SWITCH, _COUNTED),
    FlagRow("--defrag-thold -dt", _VALUE, _OWN_NAMES),
    FlagRow("--context-shift", _SWITCH, _OWN_NAMES, opposites="--no-context-shift"),
    FlagRow("--rope-scaling", _VALUE, variable="ROPE_SCALING_TYPE"),
    FlagRow("--rope-scale", _VALUE, Trait.EXTENDS_CONTEXT),
    FlagRow("--rope-freq-scale", _VALUE, Trait.EXTENDS_CONTEXT),
    FlagRow("--cache-ram -cram", _VALUE, _COUNTED, meaning="{} MiB of host prompt cache"),
    FlagRow("--cache-prompt", _SWITCH, _OWN_NAMES, opposites="--no-cache-prompt"),
    FlagRow("--cache-idle-slots", _SWITCH, _OWN_NAMES, opposites="--no-cache-idle-slots"),
    FlagRow("--slot-prompt-similarity -sps", _VALUE, _OWN_NAMES),
    FlagRow("--ctx-checkpoints -ctxcp --swa-checkpoints", _VALUE, _COUNTED),
    FlagRow("--checkpoint-every-n-tokens -cpent", _VALUE, _OWN_NAMES, variable="CHECKPOINT_EVERY_NT"),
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
    FlagRow("--ctx-size-draft -cd", _VALUE, _OWN_NAMES),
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
    FlagRow("--lookup-cache-static -lcs", _VALUE, _OWN_NAMES),
    FlagRow("--lookup-cache-dynamic -lcd", _VALUE, Trait.FOLDER_OR_OUTPUT | _OWN_NAMES),
    # Sampling and replies
    FlagRow("--temp --temperature", _VALUE, meaning="temperature {}"),
    FlagRow("--seed -s", _VALUE, _OWN_NAMES),
    FlagRow("--predict -n --n-predict", _VALUE, _OWN_NAMES),
    FlagRow("--logit-bias -l", _VALUE, _OWN_NAMES),
    FlagRow("--json-schema -j", _VALUE, _OWN_NAMES),
    FlagRow("--json-schema-file -jf", _VALUE, _OWN_NAMES),
    FlagRow("--reverse-prompt -r", _VALUE, _OWN_NAMES),
    FlagRow("--backend-sampling -bs", _SWITCH, _OWN_NAMES),
    FlagRow("--special -sp", _SWITCH, _OWN_NAMES),
    FlagRow("--escape -e", _SWITCH, _OWN_NAMES, opposites="--no-escape"),
    FlagRow("--ignore-eos", _SWITCH),
    FlagRow("--spm-infill", _SWITCH),
    # The log
    FlagRow("-lv --verbosity --log-verbosity", _VALUE, Trait.NO_DRY_RUN | Trait.NOT_TUNING),
    FlagRow("-v --verbose --log-verbose", _SWITCH, shares_name="-lv"),
    FlagRow("--log-file", _VALUE, Trait.FOLDER_OR_OUTPUT | Trait.NO_DRY_RUN),
    FlagRow("--log-disable", _SWITCH, Trait.NO_DRY_RUN),
    FlagRow("--log-colors", _VALUE),
    FlagRow("--log-prefix", _SWITCH, _OWN_NAMES, opposites="--no-log-prefix"),
    FlagRow("--log-timestamps", _SWITCH, _OWN_NAMES, opposites="--no-log-timestamps"),
    FlagRow("--perf", _SWITCH, _OWN_NAMES, opposites="--no-perf"),
)

FLAG_MEANINGS = {row.name: row.meaning for row in TABLE if row.meaning is not None}
DRAFTERS_FLAGS = {row.for_drafter: row.name for row in TABLE if row.for_drafter}  # -ctkd is the drafter's -ctk
_ROWS_BY_VARIABLE = {row.variable: row for row in TABLE if row.variable}


class _Help(Struct):
    """This holds the text of a --help, parsed."""

    rows: dict[str, FlagRow] = {}  # by spelling
    first_lines: dict[str, str] = {}  # by spelling
    rows_by_variable: dict[str, FlagRow] = {}  # by the variable's whole name


class Build(Struct, frozen=True):
    """A Build tells which flags one program of llama.cpp takes, from its --help. With no help, it is a current one."""

    help_text: str | None = None

    def takes(self, flag: str) -> bool:
        if self.help_text is None:
            return True
        line = self._first_line(flag)
        return bool(line) and "has been removed" not in line

    def spelling(self, flag: str, older: str) -> str:
        """Return `flag` if this build takes it, and otherwise the older flag that it replaced."""
        return flag if self.takes(flag) else older

    def default_of(self, flag: str) -> int | None:
        """Return the number that the help gives as a flag's default, if it gives one."""
        default = re.search(r"\(default: (\d+)", self._first_line(flag))
        if default is None:
            return None
        return int(default[1])

    @property
    def speculation_types(self) -> list[str]:
        """Return the values that the help lists for --spec-type."""
        listed = re.match(r"--spec-type\s+(\S+)", self._first_line("--spec-type"))
        if listed is None:
            return []
        return re.findall(r"[\w-]+", listed[1])

    def listed_row(self, flag: str) -> FlagRow | None:
        """Return the spellings and the arity that the help gives for a flag, or None if it does not list the flag."""
        return self._help.rows.get(_with_dashes(flag))

    def row_of_variable(self, variable: str) -> FlagRow | None:
        """Return the flag that the help says a variable sets, unless that flag names weights."""
        listed = self._help.rows_by_variable.get(variable)
        if listed is None or _names_weights(listed):
            return None
        return listed

    def known_spelling(self, flag: str) -> str:
        """Return the table's spelling of what this build means by `flag`, or `flag` itself if the table has none."""
        listed = self.listed_row(flag)
        if listed is None or row_of(flag) or _names_weights(listed):
            return flag
        for synonym in listed.synonyms_of(_with_dashes(flag)):
            if row_of(synonym):
                return synonym
        return flag

    def with_known_spellings(self, flags: Flags) -> list[str]:
        """Return the words of these flags, with each flag in its `known_spelling`."""
        words = []
        for flag in flags.items:
            spelling, equals, value = flag.words[0].partition("=")
            words += [self.known_spelling(spelling) + equals + value, *flag.words[1:]]
        return words

    @property
    def _help(self) -> _Help:
        return _parse_help(self.help_text or "")

    def _first_line(self, flag: str) -> str:
        return self._help.first_lines.get(_with_dashes(flag), "")


NO_BUILD = Build()


def row_of(flag: str) -> FlagRow | None:
    """Return the table's row for any spelling of a flag, or None if the flag has no row."""
    return _rows_by_spelling().get(_with_dashes(flag))


def canonical(flag: str) -> str:
    """Return the name of a flag, given any of its spellings."""
    row = row_of(flag)
    if row is None or Trait.OWN_NAMES in row.traits:
        return _with_dashes(flag)
    return row.name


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
    return row is None or not row.is_opposite(_with_dashes(flag.words[0]))


def replacement_for(flag: str) -> str:
    """Return what to write in place of a flag for a build that lacks it, or "" if we know of nothing."""
    row = row_of(flag)
    if row is None:
        return ""
    if row.is_opposite(_with_dashes(flag)):
        return row.instead_of_opposite
    return row.instead


def flag_for_setting(key: str, build: Build = NO_BUILD) -> str:
    """Return the flag that a setting's key stands for. The key is a variable, or a spelling without its dashes."""
    if key.startswith(("LLAMA_", "HF_")):
        short_variable = re.sub("^LLAMA_(?:ARG_)?", "", key)
        row = build.row_of_variable(key) or _ROWS_BY_VARIABLE.get(short_variable)
        if row:
            return row.spellings.split()[0]
        key = short_variable.lower()
    bare = _with_dashes(key)
    for flag in (f"--{bare}", f"-{bare}"):
        if build.listed_row(flag) or row_of(flag):
            return flag
    return f"--{bare}"


def words_for_setting(key: str, value: str, build: Build = NO_BUILD) -> list[str]:
    """Return a setting as the words of a command line.

    A switch that is false becomes its opposite, or nothing. An unknown key is a switch if its value is a word such as
    true or off.
    """
    flag = flag_for_setting(key, build)
    row = build.listed_row(flag) or row_of(flag)
    truth = value.lower()
    if row is None:
        is_a_switch = truth.isalpha() and truth in (*TRUE_WORDS, *FALSE_WORDS)
        row = FlagRow(flag, takes_value=not is_a_switch)
    if row.takes_value:
        return [flag, value]
    if truth not in FALSE_WORDS:
        return [flag]
    if opposite := row.opposite_of(flag):
        return [opposite]
    return []


def _with_dashes(flag: str) -> str:
    """Return a flag as the engine reads it, which takes an underscore for a dash."""
    return flag.replace("_", "-")


def _names_weights(listed: FlagRow) -> bool:
    """Return True for a flag of the help that names weights, which only the table may recognise.

    Weights are located before any build is asked. A file that only the help led to would pass for sized when it is not.
    """
    return any(canonical(spelling) in names_with(Trait.WEIGHTS) for spelling in listed.all_spellings)


@cache
def _rows_by_spelling() -> dict[str, FlagRow]:
    rows: dict[str, FlagRow] = {}
    for row in TABLE:
        rows |= dict.fromkeys(row.all_spellings, row)
    return rows


@cache
def _parse_help(text: str) -> _Help:
    parsed = _Help()
    row = None
    for line in text.splitlines():
        if start := _HELP_SPELLINGS.match(line):
            row = _help_row(re.split(r", +", start[1]), takes_value=bool(start[2]))
            for spelling in row.all_spellings:
                parsed.rows.setdefault(spelling, row)
                parsed.first_lines.setdefault(spelling, line)
        if row and (variable := _HELP_VARIABLE.search(line)):
            parsed.rows_by_variable.setdefault(variable[1], row)
    return parsed


def _help_row(spellings: list[str], takes_value: bool) -> FlagRow:
    """Return a row for the spellings on one line of a --help.

    A switch's opposites come after its last plain long spelling, as in "-kvo, --kv-offload, -nkvo, --no-kv-offload".
    """
    end = len(spellings)
    if spellings[-1].startswith("--no-"):
        for index, spelling in enumerate(spellings):
            if spelling.startswith("--") and not spelling.startswith("--no-"):
                end = index + 1
    return FlagRow(" ".join(spellings[:end]), takes_value, opposites=" ".join(spellings[end:]))
