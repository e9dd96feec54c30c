"""Who listens on a port, and which addresses stay on this machine."""

import errno
import ipaddress
import socket
import sys
from contextlib import suppress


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

    anywhere, address = ("0.0.0.0", "::"), address_of(host)
    try:
        listening = [found for found in psutil.net_connections("tcp") if found.status == psutil.CONN_LISTEN]
    except psutil.AccessDenied:
        return {None}
    on_port = [(found.laddr.ip, found.pid) for found in listening if found.laddr and found.laddr.port == port]
    return {pid for ip, pid in on_port if address in anywhere or ip in (address, *anywhere)}


def describe_holder(host: str, port: int) -> str:
    import psutil

    for pid in filter(None, listeners(host, port)):
        with suppress(psutil.Error):
            return f"{psutil.Process(pid).name()} (pid {pid})"
    return "another user's process"
