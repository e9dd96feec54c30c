"""Network addresses and ports: which addresses stay on this machine, and who listens on a port."""

import errno
import ipaddress
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path

# Each address that means "every interface", with the address that reaches such a listener from this machine.
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_PRIVATE_SUFFIXES = (".local", ".lan", ".internal", ".home.arpa", ".ts.net", ".localhost")
_LISTENING_STATE = "0A"  # in /proc/net/tcp
_ESTABLISHED_STATE = "01"
_DISCARD_PORT = 9


# Addresses


def is_loopback(host: str) -> bool:
    """Return True if only this machine can reach the host. Nothing is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_private(host: str) -> bool:
    """Return True if the name alone shows a host to be on this machine or its network. Nothing is looked up."""
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:
        return "." not in host or host.endswith(_PRIVATE_SUFFIXES)


def is_local_address(host: str) -> bool:
    """Return True if the host is an address of this machine."""
    return host == "0.0.0.0" or _bind_error(host, 0) is None


def address_of(host: str) -> str:
    """Return the host's IP address, or its name if that cannot be looked up."""
    try:
        return socket.gethostbyname(host)
    except OSError:
        return host


def address_towards(host: str) -> str | None:
    """Return this machine's address on the route to another host, or None if there is no route. Nothing is sent."""
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, _DISCARD_PORT))
        return str(probe.getsockname()[0])
    return None


def interface_with(address: str) -> str | None:
    """Return the name of the network interface that has this address, or None."""
    import psutil

    for interface, assignments in psutil.net_if_addrs().items():
        if any(assignment.address == address for assignment in assignments):
            return interface
    return None


def url_for(host: str, port: int) -> str:
    """Return the URL at which this machine reaches a server that listens on this host and port."""
    host = _address_to_connect_to(host)
    if ":" in host:
        return f"http://[{host}]:{port}"
    return f"http://{host}:{port}"


# Ports


def refuses_connections(host: str, port: int) -> bool:
    """Return True if nothing listens on the port. A server that is only busy does not refuse."""
    try:
        socket.create_connection((_address_to_connect_to(host), port), timeout=0.05).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False


def is_taken(host: str, port: int) -> bool:
    """Return True if a new server could not bind the port because it is in use."""
    error = _bind_error(host, port)
    return error is not None and error.errno == errno.EADDRINUSE


def has_listener(host: str, port: int) -> bool:
    """Return True if the port is taken by something that listens on it.

    A port can also be taken by the closed connections of a server that has gone.
    """
    return is_taken(host, port) and bool(listeners(host, port))


def listeners(host: str, port: int) -> set[int | None]:
    """Return the pids that would answer on this host and port. None stands for another user's process."""
    import psutil

    address = address_of(host)
    try:
        connections = psutil.net_connections("tcp")
    except psutil.AccessDenied:
        return {None}
    pids = set()
    for connection in connections:
        local = connection.laddr
        if connection.status != psutil.CONN_LISTEN or not local:
            continue
        if local.port == port and _addresses_overlap(local.ip, address):
            pids.add(connection.pid)
    return pids


def listening_sockets(host: str, port: int) -> set[int]:
    """Return the inodes of the sockets that would answer on this host and port, whoever holds them.

    Only Linux shows these.
    """
    return _sockets_in_state(_LISTENING_STATE, host, port)


def connected_sockets(host: str, port: int) -> set[int]:
    """Return the inodes of the sockets on which a server holds its clients' connections. Only Linux shows these."""
    return _sockets_in_state(_ESTABLISHED_STATE, host, port)


def describe_holder(host: str, port: int) -> str:
    """Return words for the process that listens on the port, such as "nginx (pid 12)"."""
    import psutil

    for pid in listeners(host, port):
        if pid:
            with suppress(psutil.Error):
                return f"{psutil.Process(pid).name()} (pid {pid})"
    return "another user's process"


def _sockets_in_state(state: str, host: str, port: int) -> set[int]:
    address = address_of(host)
    inodes = set()
    for table in Path("/proc/net").glob("tcp*"):
        for line in table.read_text().splitlines()[1:]:
            columns = line.split()
            hex_address, _, hex_port = columns[1].partition(":")
            is_wanted = columns[3] == state and int(hex_port, 16) == port
            if is_wanted and _addresses_overlap(_address_from_hex(hex_address), address):
                inodes.add(int(columns[9]))
    return inodes


def _address_to_connect_to(host: str) -> str:
    """Return where to connect to a server that was told to listen on this host."""
    return _LOOPBACK_OF_WILDCARD.get(host, host)


def _addresses_overlap(first: str, second: str) -> bool:
    return first == second or first in _LOOPBACK_OF_WILDCARD or second in _LOOPBACK_OF_WILDCARD


def _address_from_hex(digits: str) -> str:
    """Decode an address from /proc/net/tcp, which writes it as 32-bit words in this machine's byte order."""
    words = re.findall(".{8}", digits)
    packed = b"".join(int(word, 16).to_bytes(4, sys.byteorder) for word in words)
    return str(ipaddress.ip_address(packed))


def _bind_error(host: str, port: int) -> OSError | None:
    """Try to bind the port as a server would, and return the error if that fails."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            if sys.platform != "win32":  # there it would allow binding over a live listener
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        return error
    return None
