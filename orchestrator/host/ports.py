"""Who listens on a port, and which addresses stay on this machine."""

import errno
import ipaddress
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path

_LISTEN = "0A"


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def is_private(host: str) -> bool:
    """Whether the name alone shows a host to be on this machine or its network. Nothing is looked up."""
    with suppress(ValueError):
        return not ipaddress.ip_address(host).is_global
    return "." not in host or host.endswith((".local", ".lan", ".internal", ".home.arpa", ".ts.net", ".localhost"))


def address_of(host: str) -> str:
    """Its IP address, or the name itself if that cannot be looked up."""
    with suppress(OSError):
        return socket.gethostbyname(host)
    return host


def reachable(host: str) -> str:
    """Where to connect to a server that was told to listen on `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def refuses_connections(host: str, port: int) -> bool:
    """True if nothing listens there. A server that is only busy does not refuse."""
    try:
        socket.create_connection((reachable(host), port), timeout=0.05).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def url_for(host: str, port: int) -> str:
    host = reachable(host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _bind_error(host: str, port: int) -> OSError | None:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            if sys.platform != "win32":  # there it would allow binding over a live listener
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        return error
    return None


def is_taken(host: str, port: int) -> bool:
    error = _bind_error(host, port)
    return error is not None and error.errno == errno.EADDRINUSE


def is_held(host: str, port: int) -> bool:
    """Whether something listens there. A port can also be taken by the closed connections of a server that has gone."""
    return is_taken(host, port) and bool(listeners(host, port))


def is_ours(host: str) -> bool:
    """Whether `host` is an address of this machine."""
    return host == "0.0.0.0" or _bind_error(host, 0) is None


def listeners(host: str, port: int) -> set[int | None]:
    """The pids that would answer on this address. None stands for another user's process."""
    import psutil

    address = address_of(host)
    try:
        listening = [found for found in psutil.net_connections("tcp") if found.status == psutil.CONN_LISTEN]
    except psutil.AccessDenied:
        return {None}
    on_port = [(found.laddr.ip, found.pid) for found in listening if found.laddr and found.laddr.port == port]
    return {pid for ip, pid in on_port if _overlap(ip, address)}


def listening_sockets(host: str, port: int) -> set[int]:
    """The inodes of the sockets that would answer on this address, whoever holds them. Linux only."""
    inodes, address = set(), address_of(host)
    for table in Path("/proc/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            words, _, own_port = row[1].partition(":")
            packed = b"".join(int(word, 16).to_bytes(4, sys.byteorder) for word in re.findall(".{8}", words))
            is_listening = row[3] == _LISTEN and int(own_port, 16) == port
            if is_listening and _overlap(str(ipaddress.ip_address(packed)), address):
                inodes.add(int(row[9]))
    return inodes


def _overlap(one: str, other: str) -> bool:
    return one == other or bool({one, other} & {"0.0.0.0", "::"})


def address_towards(host: str) -> str | None:
    """This machine's address on the route to another. Nothing is sent."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return str(probe.getsockname()[0])
    return None


def interface_with(address: str) -> str | None:
    import psutil

    named = psutil.net_if_addrs().items()
    return next((name for name, addresses in named if any(one.address == address for one in addresses)), None)


def describe_holder(host: str, port: int) -> str:
    import psutil

    for pid in filter(None, listeners(host, port)):
        with suppress(psutil.Error):
            return f"{psutil.Process(pid).name()} (pid {pid})"
    return "another user's process"
