"""Two hosts on one machine: network namespaces joined by a cable. It needs root and iproute2."""

import contextlib
import os
import subprocess
from collections.abc import Iterator

ADDRESSES = ["192.0.2.1", "192.0.2.2"]


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True, capture_output=True)


@contextlib.contextmanager
def two_hosts(
    names: tuple[str, str] = ("first", "second"), megabits: float | None = None
) -> Iterator[list[list[str]]]:
    """For each host, the words that put a command on it. `megabits` a second go each way."""
    spaces = [f"dpjax-{os.getpid()}-{os.urandom(2).hex()}-{i}" for i in range(2)]
    with contextlib.ExitStack() as stack:
        for space in spaces:
            ip("netns", "add", space)
            stack.callback(ip, "netns", "delete", space)
        cable = f"link add cable type veth peer cable netns {spaces[1]}"
        ip("-n", spaces[0], *cable.split())
        for space, address in zip(spaces, ADDRESSES, strict=True):
            ip("-n", space, "address", "add", f"{address}/24", "dev", "cable")
            ip("-n", space, "link", "set", "cable", "up")
            ip("-n", space, "link", "set", "lo", "up")
            if megabits:
                limit = f"tbf rate {megabits:.0f}mbit burst 256kb latency 100ms"
                ip("netns", "exec", space, *f"tc qdisc add dev cable root {limit}".split())
        rename = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"']
        yield [["ip", "netns", "exec", s, *rename, n] for s, n in zip(spaces, names, strict=True)]
