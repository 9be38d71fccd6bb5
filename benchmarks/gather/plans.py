"""Programs, messages and bytes of the host collectives, for jobs too large to start here.

Nothing is run. Each call is planned, its programs are lowered for an abstract mesh, and messages
and bytes are read from their collective-permutes.
"""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import AbstractMesh

from benchmarks.harness import driver
from dpjax._collectives.rounds import broadcast_tree
from dpjax._core.topology import AXIS
from dpjax._host import exchange, plan, wire

Program = tuple[int, wire.Route]
_PERMUTE = re.compile(r"source_target_pairs = .*? : tensor<(\d+)x2xi64>.*?\(tensor<([\dx]+)xui8>")


def programs(sizes: Sequence[int], target: int | None = None) -> list[Program]:
    """What an exchange of payloads of these sizes runs, in order, from the handshake on."""
    slot = plan.slot_size(len(sizes))
    inline = slot - exchange._HEADER.size
    bulk = [n if n > inline and rank != target else 0 for rank, n in enumerate(sizes)]
    found: list[Program] = [(slot, "all-gather")]
    for chunk in plan.plan_rounds(bulk, to_all=target is None):
        if isinstance(chunk, plan.Packed):
            found.append((chunk.size, "all-reduce"))
        elif chunk.source is None:
            found.append((chunk.size, "all-gather"))
        elif target is None:
            found += [(chunk.size, hop) for hop in broadcast_tree(chunk.source, len(sizes))]
        else:
            found.append((chunk.size, ((chunk.source, target),)))
    return found


@functools.cache
def traffic(processes: int, size: int, route: wire.Route) -> tuple[int, int]:
    """The messages and bytes that one run of a program sends, over all processes."""
    text = wire.lower(AbstractMesh((processes,), (AXIS,)), size, route).as_text()
    if other := re.search(r"stablehlo\.(all_\w+|reduce_scatter|collective_broadcast|while)", text):
        raise ValueError(f"the program has {other[0]}, whose messages its text does not show")
    hops = [(int(n), math.prod(map(int, shape.split("x")))) for n, shape in _PERMUTE.findall(text)]
    return sum(pairs for pairs, _ in hops), sum(pairs * each for pairs, each in hops)


def cases(processes: int) -> dict[str, tuple[list[int], int | None]]:
    """Each process's bytes, and the target."""
    uneven = np.random.default_rng(0).integers(2_000_000, size=processes).tolist()
    return {
        "shard_batches, one batch": ([16] * processes, None),
        "All-gather, 1 MB each": ([10**6] * processes, None),
        "All-gather, 0 to 2 MB each": (uneven, None),
        "Broadcast, 10 MB": ([10**7] + [0] * (processes - 1), None),
        "Gather, 0 to 2 MB each": (uneven, 0),
    }


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    columns: dict[str, dict[str, Any]] = defaultdict(dict)
    for processes in (8, 64, 1024):
        for case, (sizes, target) in cases(processes).items():
            run = programs(sizes, target)
            messages, sent = np.sum([traffic(processes, *program) for program in run], axis=0)
            least = sum(sizes) * (processes - 1) if target is None else sum(sizes) - sizes[target]
            row = f"{case}, {processes:,} processes"
            columns["Programs"][row] = len(set(run))
            columns["Messages"][row] = f"{messages:,}"
            columns["MB"][row] = float(sent / 1e6)
            columns["Bytes / minimum"][row] = float(sent / least)
    driver.report("gather_plans", args.out, {"Computed": columns})


if __name__ == "__main__":
    main()
