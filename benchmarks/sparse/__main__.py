"""The sparse embedding step beside dense JAX and PyTorch DDP, on two and four processes."""

import contextlib
import functools
import os
from collections import defaultdict
from typing import Any

import numpy as np

from benchmarks.harness import driver
from benchmarks.harness.driver import ratio, spread
from benchmarks.workloads.embeddings import WIDTH

COPIES = {"dpjax": 2, "PyTorch": 2, "pad to max": 2, "dense": 4}  # Of the table, in each process.


def measure(processes: int, sizes: list[int], torch: str, rounds: int, tables: Any) -> list[str]:
    room = 0.6 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(driver.start("benchmarks.sparse.jax_worker", processes))
        jobs = {"dpjax": ours, "dense": ours}
        if torch != "none":
            jobs["PyTorch"] = stack.enter_context(
                driver.start("benchmarks.sparse.torch_worker", processes, "both", torch)
            )
        built = {}
        for rows in sizes:
            for variant, job in (jobs | ({"pad to max": ours} if rows == 10**5 else {})).items():
                need = COPIES[variant] * rows * WIDTH * 4 * processes
                if need < room:
                    room -= need
                    name = f"{variant}, {rows:,} rows"
                    built[name] = job, 1 if variant == "dense" and rows > 10**4 else 16
                    if temporary := job("build", name, variant, rows)[0]:
                        tables["Temporary memory, MB"][f"{processes} processes"][name] = temporary
                    expected = ours("first_rows", f"dpjax, {rows:,} rows")[0]
                    np.testing.assert_allclose(job("first_rows", name)[0], expected, atol=1e-5)
        for kind in ("uniform", "zipf", "imbalanced"):
            column = f"{processes}, {kind}"
            for name, (job, _) in built.items():
                job("use_ids", name, kind)
                if "100,000 " in name:
                    run = functools.partial(job, "run", name, 4)
                    tables["Wire, MB"][column][name] = driver.wire_megabytes(run, 4)
            timers = {name: job.timer(name, count) for name, (job, count) in built.items()}
            times = driver.interleave(timers, rounds)
            tables["Step, ms"][column] = {name: spread(values) for name, values in times.items()}
            pairs = [
                (f"dpjax, {n:,} rows", f"{v}, {n:,} rows")
                for v in ("dense", "PyTorch")
                for n in sizes
            ]
            pairs += [(f"dpjax, {n:,} rows", "dpjax, 100,000 rows") for n in sizes if n > 10**5]
            for a, b in pairs:
                if a in times and b in times:
                    tables["Time ratio"][column][f"{a} / {b}"] = ratio(times[a], times[b])
        return sorted({job("version")[0] for job in jobs.values()})


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    driver.isolate()
    tables: Any = defaultdict(lambda: defaultdict(dict))
    sizes = [10**n for n in ((3, 5) if args.quick else (3, 4, 5, 6, 7))]
    for processes in (2,) if args.quick else (2, 4):
        versions = measure(processes, sizes, args.torch, 3 if args.quick else 7, tables)
    driver.report("sparse", args.out, tables, versions=versions)


if __name__ == "__main__":
    main()
