"""systemd for tests: the real one as PID 1 of a container, and a socket that only listens as it would."""

import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress

from orchestrator.host.processes import wait_until
from tests.support.project import ROOT, TEST_CACHE

PATIENCE_S = 120

_TARGETS = ("sysinit", "basic", "multi-user", "network-online", "local-fs", "shutdown")
_ETC = {
    "passwd": "root:x:0:0::/root:/bin/sh\n",
    "group": "root:x:0:\n",
    "os-release": "ID=test\n",
    "machine-id": "1" * 32 + "\n",
}


class Listener:
    """A Listener takes systemd's end of the notify socket. It keeps each field with the time when it came."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()  # a socket takes no long path
        self.address = f"{self._folder.name}/notify"
        self.heard = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(self.address)
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def _listen(self):
        while message := self._socket.recv(4096):
            self.heard += [(field, time.monotonic()) for field in message.decode().split("\n")]

    @property
    def fields(self):
        return [field for field, _ in self.heard]

    def env(self, watchdog_s):
        return {"NOTIFY_SOCKET": self.address, "WATCHDOG_USEC": str(round(watchdog_s * 10**6))}

    def wait_for(self, text):
        assert wait_until(lambda: any(text in field for field in self.fields), PATIENCE_S), self.fields

    def close(self):
        """Stop listening, once all that was sent has been heard."""
        if self._thread.is_alive():
            self._socket.sendto(b"", self.address)
            self._thread.join()
            self._socket.close()
            self._folder.cleanup()


class Machine:
    """A Machine is a container that has booted this box's systemd. It sees a project at the project's own path."""

    def __init__(self, podman, project):
        self._podman = podman
        self._project = project
        self.units = project.path / "units"
        self.units.mkdir()
        for target in _TARGETS:
            (self.units / f"{target}.target").write_text("[Unit]\n")
        self._journal = project.path / "journal.txt"  # there is no journald
        self._alerts = project.path / "alerts.txt"
        alert = f'ExecStart=/bin/sh -c "echo %i >> {self._alerts}"'
        (self.units / "alert@.service").write_text(f"[Service]\nType=oneshot\n{alert}\n")
        self._container = None

    def install(self, name, text):
        """Save a unit, with a drop-in for the manual's alert, for this checkout's code and for a short pause."""
        (self.units / name).write_text(text)
        drop_in = self.units / f"{name}.d/test.conf"
        drop_in.parent.mkdir()
        drop_in.write_text(
            "[Unit]\nOnFailure=alert@%N.service\n[Service]\nRestartSec=1\n"
            f'Environment="PYTHONPATH={ROOT}" OMP_THREAD_LIMIT=1\nStandardOutput=append:{self._journal}\n'
        )

    def boot(self, *options):
        root = self._podman.folder / "root"
        (root / "etc").mkdir(parents=True)
        for name, text in _ETC.items():
            (root / "etc" / name).write_text(text)
        for top in ("bin", "lib", "lib64", "sbin"):
            (root / top).symlink_to(f"usr/{top}")
        read_only = {"/usr", sys.base_prefix, sys.prefix, ROOT, TEST_CACHE}
        self._container = self._podman(
            *("run", "--detach", "--tty", "--network=none", "--systemd=always", *options),
            *(f"--volume={path}:{path}:ro" for path in read_only),
            f"--volume={self._project.path}:{self._project.path}",
            f"--env=SYSTEMD_UNIT_PATH={self.units}",
            *("--rootfs", root, "/lib/systemd/systemd", "--unit=basic.target"),
        )
        assert wait_until(self._has_booted, PATIENCE_S), self._podman("logs", self._container)

    def _has_booted(self):
        with suppress(AssertionError):
            return self.systemctl("is-active", "basic.target")
        return False

    def run(self, *argv):
        return self._podman(
            "exec", f"--workdir={self._project.path}", f"--env=PYTHONPATH={ROOT}", self._container, *argv
        )

    def systemctl(self, *arguments):
        return self.run("systemctl", *arguments)

    def orchestrator(self, *arguments):
        """Run a command as the user would in a shell, whatever its exit code."""
        return self.run("sh", "-c", '"$@" || true', "-", sys.executable, "-m", "orchestrator", *arguments)

    def show(self, unit):
        return dict(line.split("=", 1) for line in self.systemctl("show", "--all", unit).splitlines())

    def wait_for(self, unit, **wanted):
        """Return a unit's properties once these have the wanted values."""
        deadline = time.monotonic() + PATIENCE_S
        while True:
            shown = self.show(unit)
            seen = {name: shown[name] for name in wanted}
            if seen == wanted:
                return shown
            assert time.monotonic() < deadline, (seen, shown["StatusText"], self.journal)
            time.sleep(0.2)

    def processes(self):
        """Return the pid and the name of each process, less systemd and the one that lists them."""
        rows = [line.split(maxsplit=1) for line in self.run("ps", "-e", "-o", "pid=,comm=").splitlines()]
        return {int(pid): name for pid, name in rows if name not in ("systemd", "ps")}

    def signal_engine(self, signal_name):
        (pid,) = [pid for pid, name in self.processes().items() if name == "llama-server"]
        self.run("kill", f"-{signal_name}", pid)

    @property
    def journal(self):
        return self._journal.read_text() if self._journal.exists() else ""

    @property
    def alerts(self):
        return self._alerts.read_text().split() if self._alerts.exists() else []


def complaints_about(path):
    """Return what `systemd-analyze verify` says of a unit's file."""
    done = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    return [line for line in done.stderr.splitlines() if done.returncode or path.name in line]
