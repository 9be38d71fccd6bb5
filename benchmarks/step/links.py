"""Steps between two network namespaces, over a link of limited rate. It needs root."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import dpjax
from benchmarks.harness import driver
from benchmarks.harness.driver import fastest, ratio, spread
from benchmarks.harness.hosts import two_hosts
from benchmarks.harness.race import STEPS, Race, overhead, overheads
from benchmarks.workloads import models

COMPRESSIONS = {"bf16": "bf16", "fp16": "fp16", "PowerSGD(4)": dpjax.PowerSGD(4)}
DDP = ["DDP 1 MB", "DDP 4 MB", "DDP 25 MB"]
PAYLOAD = 1448 / 1514  # Of each Ethernet frame.
OURS, NONE = "dpjax, jax", "no communication, jax"


@contextlib.contextmanager
def linked(megabits: float, torch: str) -> Iterator[tuple[driver.Job, driver.Job | None]]:
    with two_hosts(megabits=megabits) as hosts, contextlib.ExitStack() as stack:
        ours, theirs = (
            stack.enter_context(driver.start("benchmarks.step.jax_worker", 2, hosts=hosts)),
            None,
        )
        if torch != "none":
            job = driver.start("benchmarks.step.torch_worker", 2, "both", torch, hosts)
            theirs = stack.enter_context(job)
        yield ours, theirs


def at_a_gigabit(
    model: str, ours: driver.Job, theirs: driver.Job | None, rounds: int
) -> dict[str, Any]:
    race = Race(model)
    for variant in ("no communication", "pmean", "dpjax", "jit", "sockets"):
        race.enter("jax", ours, variant)
    for name, compression in COMPRESSIONS.items() if model == "wide" else ():
        race.enter("jax", ours, f"dpjax {name}", compression=compression)
    for variant in [*DDP, "alone"] if theirs else []:
        race.enter("torch", theirs, variant)
    times = race.run(rounds)
    ratios = {
        "best plain JAX": ratio(times[OURS], times[fastest(times, ["pmean, jax", "jit, jax"])])
    }
    if theirs:
        best = fastest(times, [f"{variant}, torch" for variant in DDP])
        ratios["best PyTorch DDP"] = ratio(times[OURS], times[best])
    tables = {"Step, ms": {name: spread(values) for name, values in times.items()}}
    tables |= {"dpjax's time against": ratios, "Overhead, ms": overheads(times, "jax")}
    if model == "wide":
        gains = {name: ratio(times[OURS], times[f"dpjax {name}, jax"]) for name in COMPRESSIONS}
        tables["Throughput against uncompressed"] = gains
    return tables


def hidden(model: str, ours: driver.Job, rounds: int) -> dict[str, Any]:
    """On a link that takes as long as the backward pass, timed in the job `ours`."""
    race = Race(model)
    for variant in ("forward", "gradient"):
        race.enter("jax", ours, variant)
    backward = statistics.median(overhead(race.run(rounds), "gradient, jax", "forward, jax"))
    megabits = 8e3 * models.megabytes(model) / PAYLOAD / backward
    with linked(megabits, "none") as (job, _):
        race = Race(model)
        for variant in ("no communication", "dpjax", "pmean", "sockets"):
            race.enter("jax", job, variant)
        times = race.run(2 * rounds)
    wire = statistics.median(times["sockets, jax"])
    shares = {
        f"share hidden by {name}": spread(
            [1 - ms / wire for ms in overhead(times, f"{name}, jax", NONE)]
        )
        for name in ("dpjax", "pmean")
    }
    return {"Mbit/s": megabits, "backward pass, ms": backward, "bare exchange, ms": wire, **shares}


def main() -> None:
    parser = driver.arguments(__doc__)
    parser.add_argument("--models", nargs="+", choices=list(STEPS))
    args = parser.parse_args()
    names = args.models or (["wide"] if args.quick else ["deep", "wide", "cnn", "gpt"])
    rounds = 3 if args.quick else 7
    tables: dict[str, dict[str, Any]] = defaultdict(dict)
    with linked(1000, args.torch) as (ours, theirs):
        for model in names:
            for title, column in at_a_gigabit(
                model, ours, theirs, rounds * (1 if model in ("wide", "gpt") else 3)
            ).items():
                tables[title][model] = column
            for job in filter(None, (ours, theirs)):
                job("forget")
        for model in [name for name in names if name in ("wide", "gpt")]:
            tables["As long as the backward pass"][model] = hidden(model, ours, rounds)
    driver.report("links", args.out, tables)


if __name__ == "__main__":
    main()
