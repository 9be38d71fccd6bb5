"""Hosts on one machine: network namespaces joined by cables. It needs root and iproute2."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator

ADDRESSES = ["192.0.2.1", "192.0.2.2", "192.0.2.3"]


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True, capture_output=True)


@contextlib.contextmanager
def _namespaces(count: int) -> Iterator[list[str]]:
    spaces = [f"dpjax-{os.getpid()}-{os.urandom(2).hex()}-{i}" for i in range(count)]
    with contextlib.ExitStack() as stack:
        for space in spaces:
            ip("netns", "add", space)
            stack.callback(ip, "netns", "delete", space)
        yield spaces


def _host(space: str, address: str, name: str) -> list[str]:
    """Brings up the namespace's cable. Returns the words that put a command on that host."""
    ip("-n", space, "address", "add", f"{address}/24", "dev", "cable")
    ip("-n", space, "link", "set", "cable", "up")
    ip("-n", space, "link", "set", "lo", "up")
    rename = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"']
    return ["ip", "netns", "exec", space, *rename, name]


@contextlib.contextmanager
def two_hosts(
    names: tuple[str, str] = ("first", "second"), megabits: float | None = None
) -> Iterator[list[list[str]]]:
    """For each host, the words that put a command on it. `megabits` a second go each way."""
    with _namespaces(2) as spaces:
        ip("-n", spaces[0], *f"link add cable type veth peer cable netns {spaces[1]}".split())
        for space in spaces if megabits else ():
            limit = f"tbf rate {megabits:.0f}mbit burst 256kb latency 100ms"
            ip("netns", "exec", space, *f"tc qdisc add dev cable root {limit}".split())
        yield list(map(_host, spaces, ADDRESSES, names))


@contextlib.contextmanager
def three_hosts() -> Iterator[tuple[list[list[str]], Callable[[int, bool], None]]]:
    """Hosts on a switch, and a function that plugs one's cable in or pulls it."""
    with _namespaces(4) as (switch, *spaces):
        ip("-n", switch, *["link", "add", "name", "switch", "up", "type", "bridge"])
        for number, space in enumerate(spaces):
            cable = f"link add port{number} up master switch type veth peer cable netns {space}"
            ip("-n", switch, *cable.split())

        def plug(number: int, is_in: bool) -> None:
            ip("-n", switch, "link", "set", f"port{number}", "up" if is_in else "down")

        yield list(map(_host, spaces, ADDRESSES, ("first", "second", "third"))), plug
