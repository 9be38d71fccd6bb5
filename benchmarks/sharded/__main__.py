"""Sharded parameters on real processes: the step's time, resident memory, and a table's traffic."""

import contextlib
import functools
import os
import tempfile
from typing import Any

from benchmarks.harness import driver
from benchmarks.harness.race import Race

WORKER = "benchmarks.sharded.jax_worker"
PEERS = ["jit", "jit gathering"]


def steps(args: Any) -> dict[str, Any]:
    table = {}
    with contextlib.ExitStack() as stack:
        jobs = dict.fromkeys(["dpjax", *PEERS], stack.enter_context(driver.start(WORKER, 2)))
        if args.torch != "none":
            torch = driver.start("benchmarks.sharded.torch_worker", 2, "both", args.torch)
            jobs["FSDP2"] = stack.enter_context(torch)
        for model in ["wide"] if args.quick else ["deep", "wide", "gpt"]:
            race = Race(model)
            for variant, job in jobs.items():
                race.enter("sharded", job, variant)
            times = dict(zip(jobs, race.run(3 if args.quick else 15).values(), strict=True))
            peers = {"the better jit": driver.fastest(times, PEERS), "FSDP2": "FSDP2"}
            table[model] = {name: driver.spread(x) for name, x in times.items()} | {
                f"dpjax against {label}": driver.ratio(times["dpjax"], times[name])
                for label, name in peers.items()
                if name in times
            }
    return {"Step, ms": table}


def memory(args: Any) -> dict[str, Any]:
    layers, width, table = 8 if args.quick else 50, 2048, {}
    # A replicated process needs as much in any job, and up to 40 bytes for each parameter.
    room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (40 * layers * width**2)
    for name, processes in {"sharded": 4, "replicated": 4 if room > 4 else 2}.items():
        with driver.start(WORKER, processes) as job, tempfile.TemporaryDirectory() as folder:
            peaks = job("life", layers, width, name == "sharded", folder)
        table[f"{name}, {processes} processes"] = {x: max(p[x] for p in peaks) for x in peaks[0]}
    ours, theirs = table.values()
    table["ratio"] = {stage: ours[stage] / theirs[stage] for stage in ours}
    return {"Peak resident MB above idle, up to the end of": table}


def tables(args: Any) -> dict[str, Any]:
    table: dict[str, Any] = {"dense update": {}, "sparse": {}}
    cases = [(10**5, 4096), (10**6, 4096), (10**6, 1024), (10**6, 64)]
    with driver.start(WORKER, 4) as job:
        for name, column in table.items():
            for rows, distinct in cases[: 1 if args.quick else None]:
                job("build_table", rows, distinct, name == "sparse")
                run = functools.partial(job, "run", "table", 4)
                column[f"{rows:,} rows, {distinct} ids"] = driver.wire_megabytes(run, 4)
    return {"Wire, MB": table}


def main() -> None:
    parts = {part.__name__: part for part in (steps, memory, tables)}
    parser = driver.arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    driver.isolate()
    for name in args.only:
        driver.report(f"sharded-{name}", args.out, parts[name](args))


if __name__ == "__main__":
    main()
