"""Time, bytes on the wire and memory of the gathers, on four processes."""

import contextlib
import functools
from collections import defaultdict
from typing import Any

import numpy as np

from benchmarks.harness import driver
from benchmarks.harness.driver import Job, ratio, spread
from benchmarks.workloads.payloads import SIZES, WIDTH

VARIANTS = ["host.all_gather", "pad to max", "ragged auto", "ragged padded"]
TORCH = "PyTorch all_gather_object"
Tables = dict[str, dict[str, dict[str, Any]]]


def least_megabytes(sizes: Any) -> float:
    return float(sum(sizes) * WIDTH * 4 * (len(sizes) - 1) / 1e6)


def arrays(ours: Job, torch: Job | None, rounds: int, tables: Tables) -> None:
    jobs = dict.fromkeys(VARIANTS, ours) | ({TORCH: torch} if torch else {})
    for case, sizes in SIZES.items():
        tables["Wire, MB"][case]["the minimum"] = least_megabytes(sizes)
        for variant, job in jobs.items():
            if buffers := job("build", variant, sizes)[0]:
                tables["Extra memory, MB"][case][variant] = buffers
            wire = driver.wire_megabytes(functools.partial(job, "run", variant, 3), 3)
            tables["Wire, MB"][case][variant] = wire
        count = 40 if case == "small" else 4
        times = driver.interleave({v: job.timer(v, count) for v, job in jobs.items()}, rounds)
        tables["Time, ms"][case] = {variant: spread(values) for variant, values in times.items()}
        for a, b in (VARIANTS[:2], VARIANTS[2:]):
            tables["Time ratio"][case][f"{a} / {b}"] = ratio(times[a], times[b])


def any_counts(ours: Job, trials: int, tables: Tables) -> None:
    rng, ratios = np.random.default_rng(0), []
    while len(ratios) < trials:
        counts = (rng.random(4) ** rng.choice([1, 3, 8]) * rng.choice([3e3, 6e3, 4e4])).astype(int)
        if counts.sum() * WIDTH * 4 > 1e6:
            ours("wire_for_counts", counts.tolist())
            ratios.append(
                driver.wire_megabytes(lambda: ours("run", "counts", 1)) / least_megabytes(counts)
            )
    summary = {"median": float(np.median(ratios)), "worst": max(ratios), "trials": trials}
    tables["Random counts above 1 MB"]["ragged auto, wire / minimum"] = summary


def objects(ours: Job, torch: Job | None, rounds: int, tables: Tables) -> None:
    jobs = {"dpjax": ours} | ({"PyTorch": torch} if torch else {})
    for case, nbytes, count in (("1 kB", 1000, 100), ("100 MB", 10**8, 1)):
        for job in jobs.values():
            job("build_objects", nbytes)
        timers = {name: job.timer("objects", count) for name, job in jobs.items()}
        times = driver.interleave(timers, min(rounds, 5) if count == 1 else rounds)
        column = tables["Objects from each process, ms"][case]
        column |= {name: spread(values) for name, values in times.items()}
        if torch:
            column["dpjax / PyTorch"] = ratio(times["dpjax"], times["PyTorch"])


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    driver.isolate()
    rounds = 3 if args.quick else 15
    tables: Tables = defaultdict(lambda: defaultdict(dict))
    with contextlib.ExitStack() as stack:
        ours, torch = stack.enter_context(driver.start("benchmarks.gather.jax_worker", 4)), None
        if args.torch != "none":
            torch = stack.enter_context(
                driver.start("benchmarks.gather.torch_worker", 4, "both", args.torch)
            )
        versions = [job("version")[0] for job in (ours, torch) if job]
        arrays(ours, torch, rounds, tables)
        any_counts(ours, 4 * rounds, tables)
        objects(ours, torch, rounds, tables)
    # The launcher's allocator keeps freed memory, which would hide a peak. This one returns it.
    with driver.start(
        "benchmarks.gather.jax_worker", 4, MALLOC_MMAP_MAX_="65536", MALLOC_MMAP_THRESHOLD_="65536"
    ) as job:
        for case in ("skewed", "balanced"):
            for variant in VARIANTS[:2]:
                job("build", variant, SIZES[case])
                tables["Extra memory, MB"][case][variant] = max(job("extra_memory", variant))
    with driver.start("benchmarks.gather.jax_worker", 2) as job:
        for nbytes in (10**7, 10**8) if args.quick else (10**7, 10**8, 10**9, 22 * 10**8):
            job("build_one_payload", nbytes)
            times = [job.timer("one payload", 1)() / (nbytes / 1e6) for _ in range(3)]
            tables["One payload, two processes"]["ms for each MB"][f"{nbytes / 1e6:,.0f} MB"] = (
                spread(times)
            )
    driver.report("gather", args.out, tables, versions=versions)


if __name__ == "__main__":
    main()
