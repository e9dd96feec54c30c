"""Talk to the systemd that started this process, as sd_notify(3) describes."""

import os
import socket
import sys
from contextlib import suppress

from msgspec import Struct

from orchestrator.secrets import safe_to_show

_MICROSECONDS = 10**6  # in a second
_LONGEST_STATUS = 500  # characters; systemd drops a whole message of more than 4,096 bytes
_SEND_TIMEOUT_S = 5


class Systemd(Struct, frozen=True):
    """This is our link to the systemd whose `Type=notify` unit runs this process."""

    address: str
    watchdog_s: float | None = None  # None if the unit has no watchdog

    def show(self, status: str) -> None:
        """Set the line that `systemctl status` shows."""
        self._send(_status_field(status))

    def still_starting(self, status: str, more_s: float) -> None:
        """Ask for the start to be given this much time from now."""
        self._send(_status_field(status), f"EXTEND_TIMEOUT_USEC={round(more_s * _MICROSECONDS)}")

    def ready(self, status: str) -> None:
        """End the start, which lets the units that wait for this one begin."""
        self._send(_status_field(status), "READY=1")

    def feed_watchdog(self, status: str) -> None:
        self._send(_status_field(status), "WATCHDOG=1")

    def stopping(self, status: str) -> None:
        """Begin the stop, during which the watchdog is off."""
        self._send(_status_field(status), "STOPPING=1")

    def _send(self, *fields: str) -> None:
        """Send one message. If it is lost, systemd's own timeouts decide what happens."""
        if sys.platform == "win32":
            return
        address = self.address
        if address.startswith("@"):  # an abstract socket
            address = "\0" + address[1:]
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.settimeout(_SEND_TIMEOUT_S)
            link.sendto("\n".join(fields).encode(errors="replace"), address)


def take_link() -> Systemd | None:
    """Return the link to systemd, or None if no unit listens to this process.

    Its variables are removed, so that no child inherits them. Podman, for one, would report the unit as ready.
    """
    address = os.environ.pop("NOTIFY_SOCKET", "")
    watchdog_us = os.environ.pop("WATCHDOG_USEC", "")
    watched_pid = os.environ.pop("WATCHDOG_PID", "")
    if not address:
        return None
    if watchdog_us.isdecimal() and watched_pid in ("", str(os.getpid())):
        return Systemd(address, int(watchdog_us) / _MICROSECONDS or None)
    return Systemd(address)


def _status_field(text: str) -> str:
    """Return a status on one line, since a second line would be read as another field."""
    line = " ".join(safe_to_show(text).split())
    return f"STATUS={line[:_LONGEST_STATUS]}"
