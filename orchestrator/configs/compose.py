"""Reading compose files. Each service is spelled as the `docker run` that starts the same container."""

import os
import re
import shlex
from pathlib import Path
from typing import Any

from orchestrator.configs.original import (
    Config,
    Original,
    command_words,
    field,
    is_true,
    join_continued_lines,
    read_each,
)
from orchestrator.configs.variables import interpolate, read_compose_variables
from orchestrator.engines.flags import not_importable
from orchestrator.secrets import is_secret

# Each of these keys is an option of `docker run`, which is given once for each of the key's values.
_OPTIONS = {
    "cap_add": "--cap-add",
    "cap_drop": "--cap-drop",
    "cpus": "--cpus",
    "cpuset": "--cpuset-cpus",
    "device_cgroup_rules": "--device-cgroup-rule",
    "group_add": "--group-add",
    "ipc": "--ipc",
    "mem_limit": "--memory",
    "memswap_limit": "--memory-swap",
    "pid": "--pid",
    "platform": "--platform",
    "runtime": "--runtime",
    "security_opt": "--security-opt",
    "shm_size": "--shm-size",
    "tmpfs": "--tmpfs",
    "user": "--user",
    "userns_mode": "--userns",
    "working_dir": "--workdir",
}
_SWITCHES = {"privileged": "--privileged", "read_only": "--read-only"}
_LIMITS = {"memory": "--memory", "cpus": "--cpus"}
_USED_FILE_KEYS = ("services", "volumes", "name", "version")
# Compose merges such a file into the main one without being asked.
_MAIN_FILE = re.compile(r"((?:docker-)?compose)\.ya?ml")
_MERGE_HINT = "Merge the files with `docker compose config --no-interpolate`, and import its output."


def is_compose(document: dict[str, Any]) -> bool:
    """Return True if a YAML document is a compose file."""
    return "services" in document


def override_file_of(path: Path) -> Path | None:
    """Return the file that compose would merge into this one, if there is one."""
    if main := _MAIN_FILE.fullmatch(path.name):
        for suffix in ("yaml", "yml"):
            override = path.with_name(f"{main[1]}.override.{suffix}")
            if override.is_file():
                return override
    return None


def read(document: dict[str, Any], path: Path, override: Any = None) -> Config:
    """Return the services of the compose file at `path`. `override` is the document of its override file."""
    file = _ComposeFile(document, path.absolute())
    overridden = field(override, "services", dict) if isinstance(override, dict) else {}

    def read_service(name: str, table: Any) -> Original:
        if name in overridden:
            raise not_importable("its override file changes it", _MERGE_HINT)
        if not isinstance(table, dict):
            raise not_importable("it is not a mapping")
        return _Service(name, table, file).original()

    left_out = [key for key in document if key not in _USED_FILE_KEYS and not key.startswith("x-")]
    left_out += [f"the override file's {name}" for name in overridden if name not in file.services]
    return Config("compose", read_each(file.services, read_service), left_out)


class _ComposeFile:
    """This holds what all the services of one file share."""

    def __init__(self, document: dict[str, Any], path: Path) -> None:
        self.path = path
        self.services = field(document, "services", dict)
        self.variables = dict(os.environ)
        dotenv = path.with_name(".env")
        if dotenv.is_file():
            self.variables = read_compose_variables(dotenv, self.variables) | self.variables
        self._volumes = field(document, "volumes", dict)
        name = self.variables.get("COMPOSE_PROJECT_NAME") or self.filled(field(document, "name", str))
        self.project = re.sub(r"[^a-z0-9_-]", "", (name or path.resolve().parent.name).lower()).lstrip("_-")

    def filled(self, value: Any) -> Any:
        """Return a YAML value with the variables in its texts filled in."""
        if isinstance(value, str):
            return interpolate(value, self.variables)
        if isinstance(value, list):
            return [self.filled(item) for item in value]
        if isinstance(value, dict):
            return {key: self.filled(inner) for key, inner in value.items()}
        return value

    def volume_name(self, key: str) -> str:
        """Return the name under which the runtime has one of the file's volumes."""
        volume = self.filled(field(self._volumes, key, dict))
        if name := field(volume, "name", str):
            return name
        if is_true(volume.get("external")):
            return key
        return f"{self.project}_{key}"


class _Service:
    """This reads one service. Each key is taken as it is read, so those that remain are the ones left out."""

    def __init__(self, name: str, table: dict[str, Any], file: _ComposeFile) -> None:
        self._name = name
        self._unread = {key: value for key, value in table.items() if not key.startswith("x-")}
        self._file = file
        self._options: list[str] = []
        self._left_out: list[str] = []

    def original(self) -> Original:
        """Return the service as a server that another tool starts."""
        if "extends" in self._unread:
            raise not_importable("it extends another service", _MERGE_HINT)
        image, needs = self._take_image()
        self._take_plain_options()
        self._take_ulimits()
        self._take_devices()
        self._take_deploy()
        self._take_volumes()
        from_env_files = self._take_environment()
        notes = self._take_network()
        command = self._take_command()
        return Original(
            name=self._name,
            words=["docker", "run", *self._options, image, *command],
            needs=needs,
            has_any_runtime=True,
            from_env_files=from_env_files,
            notes=notes,
            left_out=[*self._unread, *self._left_out],
        )

    def _take(self, key: str) -> Any:
        return self._file.filled(self._unread.pop(key, None))

    def _take_image(self) -> tuple[str, dict[str, str]]:
        """Return the image, and the entry's `needs` if compose would build it."""
        image = _text(self._take("image") or "", "image")
        needs = {}
        if self._unread.pop("build", None):
            image = image or f"{self._file.project}-{self._name}".lower()
            command = shlex.join(["docker", "compose", "-f", str(self._file.path), "build", self._name])
            needs = {"image": image, "build": f"`{command}`"}
        if not image or image.startswith("-"):
            raise not_importable("it names no image")
        return image, needs

    def _take_plain_options(self) -> None:
        for key, flag in _OPTIONS.items():
            for value in _items(self._take(key)):
                if _text(value, key).startswith(("service:", "container:")):
                    self._left_out.append(key)
                else:
                    self._options += [flag, value]
        for key, flag in _SWITCHES.items():
            if is_true(self._take(key)):
                self._options.append(flag)

    def _take_ulimits(self) -> None:
        for name, limit in _mapping(self._take("ulimits"), "ulimits").items():
            if isinstance(limit, dict):
                limit = f"{field(limit, 'soft', str)}:{field(limit, 'hard', str)}"
            self._options += ["--ulimit", f"{name}={_text(limit, 'ulimits')}"]

    def _take_devices(self) -> None:
        for device in _items(self._take("devices")):
            if isinstance(device, dict):
                parts = [field(device, key, str) for key in ("source", "target", "permissions")]
                device = ":".join(filter(None, parts))
            self._options += ["--device", _text(device, "devices")]
        for request in _items(self._take("gpus")):
            self._request_gpus({"count": request} if isinstance(request, str) else _mapping(request, "gpus"))

    def _take_deploy(self) -> None:
        deploy = _mapping(self._take("deploy"), "deploy")
        resources = _mapping(deploy.pop("resources", None), "deploy.resources")
        limits = field(resources, "limits", dict)
        reservations = field(resources, "reservations", dict)
        for key, flag in _LIMITS.items():
            if limit := limits.pop(key, None):
                self._options += [flag, _text(limit, f"limit on {key}")]
        for request in _items(reservations.pop("devices", None)):
            self._request_gpus(_mapping(request, "reserved device"))
        self._left_out += [f"deploy.{key}" for key in deploy]
        self._left_out += [f"deploy.resources.limits.{key}" for key in limits]
        self._left_out += [f"deploy.resources.reservations.{key}" for key in reservations]

    def _request_gpus(self, request: dict[str, Any]) -> None:
        driver = field(request, "driver", str)
        ids = [_text(device, "device_ids") for device in _items(request.get("device_ids"))]
        count = field(request, "count", str)
        if driver == "cdi":
            for device in ids:
                self._options += ["--device", device]
        elif driver not in ("", "nvidia"):
            raise not_importable(f"it asks the driver {driver} for its GPUs", "List them under devices.")
        elif ids:
            self._options += ["--gpus", f'"device={",".join(ids)}"']  # the value is CSV, so its commas need quotes
        else:
            self._options += ["--gpus", "all" if count in ("", "-1") else count]

    def _take_volumes(self) -> None:
        for volume in _items(self._take("volumes")):
            if isinstance(volume, dict):
                self._take_long_volume(volume)
                continue
            source, colon, rest = _text(volume, "volumes").partition(":")
            is_a_drive = len(source) == 1 and rest.startswith(("\\", "/")) and ":/" in rest
            if colon and not is_a_drive and not source.startswith((".", "/", "~", "\\")):
                source = self._file.volume_name(source)
            self._options += ["--volume", source + colon + rest]

    def _take_long_volume(self, volume: dict[str, Any]) -> None:
        kind, source, target = (field(volume, key, str) for key in ("type", "source", "target"))
        if kind == "tmpfs":
            size = field(field(volume, "tmpfs", dict), "size", str)
            self._options += ["--tmpfs", f"{target}:size={size}" if size else target]
            return
        if kind not in ("bind", "volume") or "subpath" in field(volume, "volume", dict):
            raise not_importable(f"its volume at {target} is neither a folder nor a whole volume")
        if not source:
            self._options += ["--volume", target]
            return

        if kind == "volume":
            source = self._file.volume_name(source)
        elif not re.match(r"[./~]|[A-Za-z]:", source):
            source = f"./{source}"
        bind = field(volume, "bind", dict)
        modes = [field(bind, "selinux", str), field(bind, "propagation", str)]
        if is_true(volume.get("read_only")):
            modes.insert(0, "ro")
        mode = ",".join(filter(None, modes))
        self._options += ["--volume", f"{source}:{target}:{mode}".removesuffix(":")]

    def _take_environment(self) -> list[str]:
        """Take the variables, and return the names of those that an `env_file` gives."""
        env: dict[str, str] = {}
        for item in _items(self._take("env_file")):
            file = item if isinstance(item, dict) else {"path": item}
            path = self._file.path.parent / os.path.expanduser(field(file, "path", str))  # noqa: PTH111
            if "format" in file:
                raise not_importable("its env_file has a format of its own", "Put the variables under environment.")
            if is_true(file.get("required", "true")) or os.path.exists(path):  # noqa: PTH110
                env |= read_compose_variables(path, self._file.variables | env)

        own = _assignments(self._take("environment"))
        from_files = [name for name in env if name not in own]
        for name, value in own.items():
            if value is not None:
                env[name] = _text(value, f"variable {name}")
            elif is_secret(name):
                env[name] = f"${{env.{name}}}"
            elif name in self._file.variables:
                env[name] = self._file.variables[name]
        for name, value in env.items():
            self._options += ["--env", f"{name}={value}"]
        return from_files

    def _take_network(self) -> list[str]:
        """Take the ports and the network's mode, and return notes on who can no longer reach the server."""
        for port in _items(self._take("ports")):
            if isinstance(port, dict):
                port = ":".join(field(port, key, str) for key in ("host_ip", "published", "target"))
            if re.search(r"\d-\d", _text(port, "ports")):
                raise not_importable(f"it publishes the range of ports {port}", "Publish the server's one port.")
            self._options += ["--publish", port]
        mode = self._take("network_mode")
        if mode == "host":
            self._options += ["--network", "host"]
            return []
        if mode:
            self._left_out.append("network_mode")
        if len(self._file.services) == 1:
            return []
        return [f"it joins this box's network, so the file's other services cannot reach it as {self._name}"]

    def _take_command(self) -> list[str]:
        """Take the entrypoint and the command, and return the words that follow the image."""
        entrypoint = self._take("entrypoint")
        command = _words(self._take("command"), "command")
        if entrypoint is None:
            return command
        program, *arguments = _words(entrypoint, "entrypoint") or [""]
        self._options += ["--entrypoint", program]
        return [*arguments, *command]


def _words(value: Any, key: str) -> list[str]:
    """Return the words of a command. Compose splits a text at its spaces and quotes, and gives it to no shell."""
    if isinstance(value, str):
        return command_words(join_continued_lines(value))
    return [_text(word, key) for word in _items(value)]


def _assignments(value: Any) -> dict[str, Any]:
    """Return `environment` as a mapping, in which a variable that is only named has the value None."""
    if not isinstance(value, list):
        return _mapping(value, "environment")
    assignments = {}
    for item in value:
        name, equals, text = _text(item, "environment").partition("=")
        assignments[name] = text if equals else None
    return assignments


def _items(value: Any) -> list[Any]:
    """Return the items of a key that takes one value or a list of them."""
    if isinstance(value, list):
        return value
    return [value] if value else []


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str):
        raise not_importable(f"its {key} has something other than text", "Put the value in quotes.")
    return value


def _mapping(value: Any, key: str) -> dict[str, Any]:
    return field({key: value}, key, dict)
