"""Addresses and ports."""

import contextlib
import ipaddress
import resource
import socket
import time


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if ":" in host and not (host.startswith("[") and host.endswith("]")):
        raise ValueError(
            f"the coordinator {address!r} is not HOST:PORT. An IPv6 address needs brackets and a "
            "port, as in [::1]:29400."
        )
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"the coordinator {address!r} is not HOST:PORT, such as node1:29400")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listening_host(host: str) -> str:
    """The address to bind. Not `host` itself, which its own machine may resolve to loopback."""
    if is_loopback(host):
        return "127.0.0.1" if host == "localhost" else host
    return "::" if ":" in host else "0.0.0.0"


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((listening_host(host), port), family=family, backlog=4096)


def free_port(host: str) -> int:
    with listen(host, 0) as probe:
        return probe.getsockname()[1]


def await_listener(host: str, port: int) -> None:
    """Waits some seconds at most for this host to listen as `listen(host, port)` does."""
    own = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound := listening_host(host), bound)
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((own, port), timeout=1):
            return
        time.sleep(0.005)


def is_own(host: str) -> bool:
    """Whether `host` is this host's name, or one of its IPv4 addresses."""
    if host.partition(".")[0] == socket.gethostname().partition(".")[0]:
        return True
    with contextlib.suppress(OSError), socket.socket() as probe:
        probe.bind((host, 0))
        return True
    return False


def route_to(host: str) -> tuple[str, str]:
    """The local address that reaches `host`, and the address of `host`. No packet is sent."""
    try:
        found = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
        family, kind, _, _, target = min(found, key=lambda entry: entry[0])  # IPv4 first.
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0], str(target[0])
    except OSError as error:
        raise RuntimeError(
            f"{socket.gethostname()} has no route to the coordinator {host!r} ({error}). Name rank "
            "0's host by an address that all hosts reach, in --coordinator or DPJAX_COORDINATOR."
        ) from None


def allow_many_sockets() -> None:
    """Raises the soft limit on open files to the hard one.

    Gloo keeps a socket to every peer, and the usual soft limit is 1,024 open files.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses an unlimited number.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
