"""Whether a load is still the one that its entry would start: the same weights, pin, flags and files."""

import hashlib
from contextlib import suppress
from pathlib import Path

from orchestrator.engines.target import Target
from orchestrator.registry.schema import configuration_of
from orchestrator.secrets import is_secret
from orchestrator.serving.launch import Launch
from orchestrator.units import MIB, listed
from orchestrator.weights.files import Bundle

_HASHED_BYTES = 1 * MIB
_MISSING = "missing"
_MOST_NAMED = 3


def _stamp(path: Path, from_hub: bool) -> str:
    """What tells a file from any other that takes its name, without reading 97 GB."""
    try:
        stat = path.stat()
        if stat.st_size <= _HASHED_BYTES:
            return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return _MISSING
    stamp = f"{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}"
    # The time of change cannot be set back, but it also moves when a new commit links to the same file.
    return stamp if from_hub else f"{stamp}:{stat.st_ctime_ns}"


def _stamps(weights: Bundle, paths: list[Path]) -> dict[str, str]:
    from_hub = {path for part in weights.parts if part.repo for path in part.paths}
    return {str(path): _stamp(path, path in from_hub) for path in paths}


def stamps_of(target: Target, weights: Bundle) -> dict[str, str]:
    own_build = target.installation.files() if target.installation and not target.installation.sealed else []
    return _stamps(weights, [*weights.paths, *target.engine.named_files(), *own_build])


def changed_files(launch: Launch, loaded_at: float | None = None) -> list[Path]:
    """The files that are not what this load read. The first release kept no stamps, so its loads go by `loaded_at`."""
    if launch.files:
        now = _stamps(launch.weights, list(map(Path, launch.files)))
        return [Path(path) for path, stamp in launch.files.items() if now[path] != stamp]
    return [path for path in launch.weights.paths if loaded_at and not _is_older(path, loaded_at)]


def _is_older(path: Path, time: float) -> bool:
    with suppress(OSError):
        return path.stat().st_ctime < time
    return False


def other_files_or_pin(launch: Launch, target: Target, loaded_at: float | None = None) -> list[str]:
    """What can change under a registry that has not. Nothing is asked of the network."""
    found = []
    installation, weights = target.installation, target.known_weights()
    if installation and installation.pin != launch.pin:
        found.append(f"the pin is now {installation.pin}, not {launch.pin}")
    if weights and _contents(weights) != _contents(launch.weights):
        found.append(f"the weights are now {_labels(weights)}, not {_labels(launch.weights)}")
    elif weights and launch.files:
        then = {(Path(path).name, stamp) for path, stamp in launch.files.items()}
        now = {(Path(path).name, stamp) for path, stamp in stamps_of(target, weights).items()}
        found += _has_changed([name for name, stamp in now - then if stamp != _MISSING])
    elif weights:
        found += _has_changed([path.name for path in changed_files(launch, loaded_at)])
    return found


def differences(launch: Launch, target: Target, loaded_at: float | None = None) -> list[str]:
    """How the entry, as it now resolves, differs from this load. Each is a clause for the user."""
    found = other_files_or_pin(launch, target, loaded_at)
    if weights := target.known_weights():
        tuning = target.engine.invocation(weights, target.installation, None).tuning
        for flag in dict.fromkeys([*launch.tuning, *tuning]):
            then, now = launch.tuning.get(flag), tuning.get(flag)
            if then != now:
                found.append(f"it runs with {then or f'no {flag}'}, and the entry has {now or 'none'}")
    elif not found:
        found.append("its weights are not on this machine")
    if target.engine.api_key_env and not launch.endpoint.api_key_env:
        found.append(f"it has no API key, and would now get the one in {target.engine.api_key_env}")
    if not found and launch.configuration != configuration_of(target.entry):
        found.append(f"it was started with {_other_settings(launch, target)}")
    return found


def _other_settings(launch: Launch, target: Target) -> str:
    model, knobs = target.entry, target.knobs
    recorded = {name: value for name, value in model.env.items() if not is_secret(name, value)}
    pairs = {
        "system_prompt": (launch.endpoint.system_prompt, model.system_prompt),
        "api_key_env": (launch.endpoint.api_key_env, model.api_key_env),
        "host": (launch.knobs.host, knobs.host),
        "port": (launch.knobs.port, knobs.port),
        **{f"env.{name}": (launch.env.get(name), value) for name, value in recorded.items()},
    }
    keys = [key for key, (then, now) in pairs.items() if then != now]
    return f"another {listed(keys)}" if keys else "other settings"


def _contents(weights: Bundle) -> list[tuple[str, int, str | None]]:
    return [(file.name, file.size_bytes, file.sha256) for part in weights.parts for file in part.files]


def _labels(weights: Bundle) -> str:
    return " and ".join(part.label for part in weights.parts)


def _has_changed(names: list[str]) -> list[str]:
    return [f"{name} has changed since it was loaded" for name in sorted(names)[:_MOST_NAMED]]
