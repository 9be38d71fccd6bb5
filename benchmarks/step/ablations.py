"""What each CPU-only optimisation gains: the time without it, against the time with it.

Each case also has a control, the unchanged code timed a second time, which shows the noise. The
cases on a slow link need root.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import driver
from benchmarks.harness.hosts import two_hosts
from benchmarks.workloads import embeddings, payloads

WITH, CONTROL = "with everything", "control"
Column = dict[str, dict[str, float]]
start = functools.partial(driver.start, "benchmarks.step.ablations_worker", JAX_PLATFORMS="cpu")


class Case:
    """One workload of `benchmarks.<subject>`, as it is and without each of `optimisations`."""

    def __init__(self, job: driver.Job, subject: str, *optimisations: str) -> None:
        self.job, self.subject = job, subject
        self.removed = {WITH: None, CONTROL: None} | {f"without {o}": o for o in optimisations}

    def call(self, variant: str, function: str, *args: Any) -> list[Any]:
        return self.job("without", self.removed[variant], self.subject, function, *args)

    def require_same(self, result: Callable[[str], np.ndarray]) -> None:
        """That each variant's `result` is within 1% of the first's."""
        expected = result(WITH)
        for variant in list(self.removed)[1:]:
            error = np.linalg.norm(result(variant) - expected) / np.linalg.norm(expected)
            if not error < 0.01:
                raise SystemExit(f"{self.subject}: {variant} ends {error:.1%} off")

    def measure(self, name: Callable[[str], str], count: int, rounds: int) -> Column:
        """`name` gives what the worker calls each variant, which it has built."""
        programs = {v: self.call(v, "program", name(v))[0] for v in self.removed}
        for variant, optimisation in self.removed.items():
            if optimisation and programs[variant] == programs[WITH]:
                raise SystemExit(f"{self.subject}: the same program runs {variant}")
        if programs[CONTROL] != programs[WITH]:
            raise SystemExit(f"{self.subject}: the control runs another program")

        def time(variant: str) -> float:
            return max(result["ms"] for result in self.call(variant, "time", name(variant), count))

        times = driver.interleave({v: functools.partial(time, v) for v in self.removed}, rounds)
        base = times.pop(WITH)
        ratios = {variant: driver.ratio(own, base) for variant, own in times.items()}
        return {f"{WITH}, ms": driver.spread(base), **ratios}


def sparse(job: driver.Job, rows: int, rounds: int) -> Column:
    case = Case(job, "sparse", "chunked update", "prefetch")

    def build(variant: str) -> np.ndarray:
        case.call(variant, "build", variant, "dpjax", rows)
        return case.call(variant, "first_rows", variant)[0] - embeddings.START

    case.require_same(build)
    return case.measure(lambda variant: variant, 16, rounds)


def arrays(job: driver.Job, rounds: int) -> Column:
    case = Case(job, "gather", "zero-copy receive")
    for variant in case.removed:  # Building checks the result.
        case.call(variant, "build", "host.all_gather", payloads.SIZES["balanced"])
    return case.measure(lambda _: "host.all_gather", 4, rounds)


def objects(job: driver.Job, rounds: int) -> Column:
    case = Case(job, "gather", "cached send buffer")
    case.call(WITH, "build_objects", 1000)
    return case.measure(lambda _: "objects", 100, rounds)


def step(job: driver.Job, model: str, optimisation: str, rounds: int, **options: Any) -> Column:
    case, name = Case(job, "step", optimisation), "dpjax {}".format
    case.call(WITH, "forget")
    case.require_same(lambda variant: case.call(variant, "build", model, name(variant), options)[0])
    return case.measure(name, 2, rounds)


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    rows, rounds, link_rounds = (10**5, 3, 2) if args.quick else (10**6, 41, 15)
    table: dict[str, Column] = {}
    with start(2) as job:
        versions = job("version")[:1]
        table[f"sparse step, {rows:,} rows"] = sparse(job, rows, rounds)
    with start(4) as job:
        table["balanced host.all_gather"] = arrays(job, rounds)
        table["objects of 1 kB"] = objects(job, rounds)
    if os.geteuid():
        print("The cases at 1 Gbit/s are left out, as they need root.")
    else:
        with two_hosts(megabits=1000) as hosts, start(2, hosts=hosts) as job:
            table["GPT, 1 Gbit/s"] = step(job, "gpt", "keep-alive", link_rounds)
            table["wide, bf16, 1 Gbit/s"] = step(
                job, "wide", "pairwise exchange", link_rounds, compression="bf16"
            )
    tables = {"Time against the first row's": table}
    driver.report("ablations", args.out, tables, versions=versions)


if __name__ == "__main__":
    main()
