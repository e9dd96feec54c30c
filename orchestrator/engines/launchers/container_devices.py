"""The flags that give a container this box's GPUs, and its RDMA link."""

from pathlib import Path

from orchestrator.engines.flags import Flags

_RDMA = "infiniband"


def device_flags(runtime: str, given: Flags, *, spans_nodes: bool, dev: Path = Path("/dev")) -> list[str]:
    """`given` are the user's own, whose choice of NVIDIA cards replaces ours."""
    is_podman, words = runtime == "podman", []
    chosen = [flag.value.partition(":")[0] for flag in given.items if flag.name == "--device"]
    if _has_nvidia(dev) and "--gpus" not in given and not any("nvidia" in device for device in chosen):
        words += ["--device", "nvidia.com/gpu=all"] if is_podman else ["--gpus", "all"]
    names = ["dri", "kfd", *[_RDMA] * spans_nodes]
    present = [name for name in names if (dev / name).exists()]
    for name in present:
        if not any(device.startswith(f"/dev/{name}") for device in chosen):
            words += ["--device", f"/dev/{name}"]
    if "kfd" in present:  # ROCm maps memory with calls that the default profile forbids
        words += ["--security-opt", "seccomp=unconfined"]
    if _RDMA in present:
        words += ["--ulimit", "memlock=-1", "--cap-add", "IPC_LOCK"]
    if present and "--group-add" not in given:
        groups = ["keep-groups"] if is_podman else _groups_of([dev / name for name in present])
        words += [word for group in groups for word in ("--group-add", group)]
    return words


def _has_nvidia(dev: Path) -> bool:
    under_wsl = dev.parent / "usr/lib/wsl/lib/libcuda.so.1"
    return (dev / "nvidiactl").exists() or under_wsl.exists()


def _groups_of(devices: list[Path]) -> list[str]:
    """By number: a name such as `render` would be looked up in the image, where it differs or is missing."""
    nodes = [node for device in devices for node in (device, *device.glob("*")) if not node.is_dir()]
    return [str(group) for group in sorted({node.stat().st_gid for node in nodes}) if group]
