"""Every cause of an error, and whose fault it is. A cause is the stable name that programs see in JSON."""

from enum import Enum, StrEnum, auto


class Blame(Enum):
    """Whose fault an error is. Cards, trials and bisections all go by this."""

    SETUP = auto()  # the weights, the engine's build or the settings do not work
    ROOM = auto()  # the set-up needs more memory or context than there is
    OUTSIDE = auto()  # the person, the machine or the network got in the way, which says nothing of the set-up


class Cause(StrEnum):
    """The name of one kind of error. `docs/troubleshooting.md` gives the fix for each."""

    blame: Blame

    def __new__(cls, name: str, blame: Blame = Blame.OUTSIDE) -> "Cause":
        cause = str.__new__(cls, name)
        cause._value_ = name
        cause.blame = blame
        return cause

    # The fit
    DOES_NOT_FIT = "does_not_fit", Blame.ROOM
    FIT_UNKNOWN = "fit_unknown", Blame.ROOM
    DRY_RUN_FAILED = "dry_run_failed", Blame.SETUP
    CONTEXT_TOO_SMALL = "context_too_small", Blame.ROOM

    # The engine
    NO_ENGINE = "no_engine", Blame.SETUP
    NO_PIN = "no_pin", Blame.SETUP
    INSTALL_FAILED = "install_failed", Blame.SETUP
    TOOL_MISSING = "tool_missing"
    TOOL_HUNG = "tool_hung", Blame.SETUP
    PIN_MISMATCH = "pin_mismatch", Blame.SETUP
    CHECKSUM_MISMATCH = "checksum_mismatch"
    BAD_ARCHIVE = "bad_archive", Blame.SETUP
    ENGINE_BROKEN = "engine_broken", Blame.SETUP
    NO_KERNELS = "no_kernels", Blame.SETUP
    BAD_PROJECTOR = "bad_projector", Blame.SETUP
    BAD_ADAPTER = "bad_adapter", Blame.SETUP
    BAD_TEMPLATE = "bad_template", Blame.SETUP
    BAD_ARGUMENT = "bad_argument", Blame.SETUP
    NO_EQUIVALENT = "no_equivalent", Blame.SETUP
    UNKNOWN_ARCHITECTURE = "unknown_architecture", Blame.SETUP
    UNKNOWN_GGML_TYPE = "unknown_ggml_type", Blame.SETUP
    BAD_MODEL = "bad_model", Blame.SETUP
    UNKNOWN_WEIGHT = "unknown_weight", Blame.SETUP
    READ_FAILED = "read_failed", Blame.SETUP
    NO_PINNED_MEMORY = "no_pinned_memory", Blame.SETUP
    UNSUPPORTED_SPECULATION = "unsupported_speculation", Blame.SETUP
    BAD_SPECULATION = "bad_speculation", Blame.SETUP
    V_CACHE_NEEDS_FLASH_ATTN = "v_cache_needs_flash_attn", Blame.SETUP
    CONTEXT_ABOVE_MODEL_LIMIT = "context_above_model_limit", Blame.SETUP

    # The weights
    GATED_REPO = "gated_repo"
    BAD_REPO = "bad_repo"
    NOT_ON_HUB = "not_on_hub"
    NO_REPO = "no_repo"
    NO_WEIGHTS = "no_weights", Blame.SETUP
    MISSING_FILE = "missing_file"
    MISSING_QUANT = "missing_quant"
    AMBIGUOUS_QUANT = "ambiguous_quant"
    MISSING_SHARD = "missing_shard", Blame.SETUP
    BAD_GGUF = "bad_gguf", Blame.SETUP
    BAD_SAFETENSORS = "bad_safetensors", Blame.SETUP
    NOT_CONVERTIBLE = "not_convertible", Blame.SETUP
    HUB_UNREACHABLE = "hub_unreachable"
    DISK_FULL = "disk_full"

    # A server
    NOT_READY = "not_ready"
    PORT_TAKEN = "port_taken"
    BIND_FAILED = "bind_failed"
    KEYLESS = "keyless", Blame.SETUP
    KEY_IGNORED = "key_ignored", Blame.SETUP
    HEALTH_TIMEOUT = "health_timeout", Blame.SETUP
    STALLED = "stalled", Blame.SETUP
    OUT_OF_MEMORY = "out_of_memory", Blame.ROOM
    OOM_KILLED = "oom_killed", Blame.ROOM
    MEMORY_GUARD = "memory_guard", Blame.ROOM
    NOT_ENOUGH_KV_MEMORY = "not_enough_kv_memory", Blame.ROOM
    FREE_MEMORY_BELOW_UTILIZATION = "free_memory_below_utilization", Blame.SETUP
    CPU_FALLBACK = "cpu_fallback", Blame.SETUP
    NO_DEVICE = "no_device", Blame.SETUP
    VULKAN_DEVICE_LOST = "vulkan_device_lost", Blame.SETUP
    DEVICE_LOST = "device_lost", Blame.SETUP
    STUCK = "stuck", Blame.SETUP
    CANNOT_GENERATE = "cannot_generate", Blame.SETUP
    ENGINE_DIED = "engine_died", Blame.SETUP
    REQUEST_FAILED = "request_failed", Blame.SETUP
    RUNTIME_FAILED = "runtime_failed"
    SUPERVISOR_DIED = "supervisor_died"
    NODE_UNREACHABLE = "node_unreachable"
    RANK_DIED = "rank_died", Blame.SETUP
    BAD_PARALLELISM = "bad_parallelism", Blame.SETUP
    UNREACHABLE = "unreachable", Blame.SETUP
    UNAUTHORIZED = "unauthorized"
    API_KEY_MISSING = "api_key_missing"
    BAD_URL = "bad_url"
    HOSTED_REFUSED = "hosted_refused"
    STOPPED = "stopped"
    OWNER_GONE = "owner_gone"

    # Baselines
    NO_BASELINE = "no_baseline"
    BAD_BASELINE = "bad_baseline"
    BASELINE_EXISTS = "baseline_exists"
    NO_LOGPROBS = "no_logprobs"
    TOO_NOISY = "too_noisy"

    # Trials and bisections
    BAD_CONTROL = "bad_control"
    CANNOT_APPLY = "cannot_apply"
    BAD_RANGE = "bad_range"
    BAD_ENDS = "bad_ends"

    # Files and commands
    BAD_TOML = "bad_toml"
    UNKNOWN_KEY = "unknown_key"
    WRONG_TYPE = "wrong_type"
    BAD_VALUE = "bad_value", Blame.SETUP
    BAD_NAME = "bad_name"
    BAD_ENGINE = "bad_engine"
    DUPLICATE = "duplicate"
    CYCLE = "cycle"
    NOTHINK_THINKS = "nothink_thinks", Blame.SETUP
    BAD_SUITE = "bad_suite"
    USAGE = "usage"
    BAD_SETTING = "bad_setting"
    WRONG_KIND = "wrong_kind", Blame.SETUP
    UNKNOWN_MODEL = "unknown_model"
    UNKNOWN_ENGINE = "unknown_engine"
    UNKNOWN_BOX = "unknown_box"
    UNKNOWN_CHECK = "unknown_check"
    UNKNOWN_DIMENSION = "unknown_dimension"
    UNKNOWN_COMPANY = "unknown_company"
    BAD_CONFIG = "bad_config"
    NOT_IMPORTABLE = "not_importable"
    STILL_SERVING = "still_serving"
    NO_REGISTRY = "no_registry"
    EXISTS = "exists"
    CANNOT_EDIT = "cannot_edit"
    UNREADABLE_FILE = "unreadable_file"
    TOO_LARGE = "too_large"
    OS_ERROR = "os_error"
    NO_LOG = "no_log"
    GATE_FAILED = "gate_failed", Blame.SETUP
    INTERNAL_ERROR = "internal_error"
    BAD_CARD = "bad_card"
    READ_ONLY = "read_only"
    EDITED_MEANWHILE = "edited_meanwhile"
    BAD_RECORD = "bad_record"
    NEWER_FORMAT = "newer_format"
    NO_RUN = "no_run"
    RUN_ACTIVE = "run_active"
    CONFIGURATION_CHANGED = "configuration_changed"
    DETACH_FAILED = "detach_failed"
    EDGAR_IDENTITY = "edgar_identity"
    EDGAR_REFUSED = "edgar_refused"
    EDGAR_NOT_FOUND = "edgar_not_found"
    EDGAR_FAILED = "edgar_failed"
    BAD_FILING = "bad_filing"
    NO_FILINGS = "no_filings"
    INTERRUPTED = "interrupted"
