"""Real containers: podman with a store of its own, and images of a few programs. The engines are mounted into them."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

_PROGRAMS = ("sh", "ls", "sleep", "cat")
_LOADED_LATER = ("libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1")  # by an engine and its back ends
# Stands for NVIDIA's: it prints a banner, sets up the environment, and runs whatever it is given.
SETS_UP = '#!/bin/sh\necho "== a banner =="\nexport PATH="$ENGINE:$PATH" SET_UP=yes\nexec "$@"\n'


class Podman:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="podman-"))  # podman takes no long path
        settings = {
            # crun refuses hybrid cgroups, and podman's own limits may be above those that we are allowed.
            "CONTAINERS_CONF": '[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]\n'
            f'[engine]\nruntime = "runc"\nevents_logger = "none"\ntmp_dir = "{self.folder}/tmp"\n',
            "CONTAINERS_STORAGE_CONF": f'[storage]\ndriver = "vfs"\nrunroot = "{self.folder}/run"\n'
            f'graphroot = "{self.folder}/store"\n',
        }
        for name, text in settings.items():
            (self.folder / name).write_text(text)
        self.env = {name: str(self.folder / name) for name in settings}
        self._env_words = [f"{name}={path}" for name, path in self.env.items()]

    def __call__(self, *arguments):
        done = subprocess.run(["env", *self._env_words, "podman", *map(str, arguments)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def containers(self):
        """The names of all, whether they run or not."""
        return self("ps", "--all", "--format", "{{.Names}}").split()

    def image(self, name, *, entrypoint=(), env=(), scripts=(), links=(), programs=_PROGRAMS):
        """Returns its id. `scripts` and `links` are by their path in the image."""
        with tempfile.TemporaryDirectory() as folder:
            root = Path(folder, "root")
            (root / "tmp").mkdir(parents=True)
            for program in programs:
                _copy_in(root, Path(shutil.which(program)), f"/bin/{program}")
            for path, text in dict(scripts).items():
                _place(root, path).write_text(text)
                _place(root, path).chmod(0o755)
            for path, target in dict(links).items():
                _place(root, path).symlink_to(target)
            with tarfile.open(f"{root}.tar", "w") as tar:
                tar.add(root, ".")
            changes = [f"ENV {key}={value}" for key, value in dict(env).items()]
            changes += [f"ENTRYPOINT {json.dumps(entrypoint)}"] * bool(entrypoint)
            self("import", "--quiet", *(f"--change={change}" for change in changes), f"{root}.tar", name)
        return "sha256:" + self("image", "inspect", "--format", "{{.Id}}", name)

    def llama_cpp(self, name, bin_dir, **more):
        """Like llama.cpp's own: the server is the entrypoint, and is not on PATH. Returns an engine's keys."""
        self.image(name, entrypoint=[f"{bin_dir}/llama-server"], **more)
        return {"image": name, "runtime": "podman", "mounts": [str(Path(bin_dir).parent)]}

    def vllm(self, name, bin_dir):
        """Like NVIDIA's: only the entrypoint puts vLLM on PATH. Python needs this machine's /usr."""
        links = {f"/{top}": f"usr/{top}" for top in ("bin", "lib", "lib64", "sbin")}
        scripts = {"/set-up": SETS_UP, "/etc/passwd": "root:x:0:0::/root:/bin/sh\n"}
        self.image(name, entrypoint=["/set-up"], env={"ENGINE": bin_dir}, scripts=scripts, links=links, programs=())
        mounts = {"/usr", "/etc/alternatives", sys.base_prefix, str(bin_dir.parent)}
        return {"kind": "vllm", "image": name, "runtime": "podman", "mounts": sorted(mounts)}

    def start_bystander(self):
        """Someone else's, with a name and labels as near to ours as they could come by accident."""
        self.image("localhost/bystander:1")
        options = "--detach", "--network=none", "--stop-timeout=0", "--name=orchestrator-8080-rank0"
        return self("run", *options, "--label=llm-orchestrator.owner=1/dead", "localhost/bystander:1", "sleep", "9999")

    def is_running(self, container):
        return self("container", "inspect", "--format", "{{.State.Running}}", container) == "true"

    def close(self):
        self("rm", "--all", "--force", "--time=0")
        shutil.rmtree(self.folder, ignore_errors=True)


def _place(root, path):
    place = root / str(path).lstrip("/")
    place.parent.mkdir(parents=True, exist_ok=True)
    return place


def _copy_in(root, program, path):
    shutil.copy(program, _place(root, path))
    libraries = [Path(found) for found in re.findall(r"/\S+", subprocess.check_output(["ldd", program], text=True))]
    libc = next(library for library in libraries if library.name.startswith("libc.so"))
    for library in (*libraries, *map(libc.with_name, _LOADED_LATER)):
        shutil.copy(library, _place(root, library))
