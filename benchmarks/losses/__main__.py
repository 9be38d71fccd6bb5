"""What unmodified losses cost: beside weighted ones, and beside an earlier commit."""

import contextlib
import functools
import itertools
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness import driver, race

WORKER = "benchmarks.losses.jax_worker"
# Each is timed against the first. The second is the same program again, which shows the noise.
TOKENS = ["weights", "weights again", "token mean", "token mean and penalty"]
STEPS = {"gpt": TOKENS, "cnn": ["dpjax's BatchNorm", "Flax's BatchNorm"]}


@contextlib.contextmanager
def package_at(commit: str) -> Iterator[str]:
    """A PYTHONPATH with that commit's dpjax, and today's benchmarks."""
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", commit, "dpjax"], cwd=driver.ROOT)
        subprocess.run(["tar", "-xC", old], input=archive, check=True)
        yield f"{old}{os.pathsep}{driver.ROOT}"


def steps(old: str, rounds: int) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Times against each model's first variant and against the `old` package, and collectives."""
    tables: tuple[dict[str, Any], dict[str, Any], dict[str, Any]] = {}, {}, {}
    start = functools.partial(driver.start, WORKER, 2, "both")
    with start() as now, start(PYTHONPATH=old) as then:
        jobs = {"now": now, "then": then}
        for model, variants in STEPS.items():
            cases = list(itertools.product(variants, jobs))
            first, *others = (jobs[when]("build", model, name)[0] for name, when in cases)
            if any(np.linalg.norm(x - first) > 1e-3 * np.linalg.norm(first) for x in others):
                raise SystemExit(f"{model}: the variants train differently")
            timers = {f"{x} {when}": jobs[when].timer(x, race.STEPS[model]) for x, when in cases}
            times = driver.interleave(timers, rounds)
            base = times[f"{variants[0]} now"]
            tables[0][model] = {f"{variants[0]}, ms": driver.spread(base)}
            tables[0][model] |= {x: driver.ratio(times[f"{x} now"], base) for x in variants[1:]}
            tables[1][model] = {
                x: driver.ratio(times[f"{x} now"], times[f"{x} then"]) for x in variants
            }
            tables[2][model] = {
                f"{x}, {when}": jobs[when]("collectives", model, x)[0] for x, when in cases
            }
    return tables


def tracing(old: str, names: list[str], rounds: int) -> dict[str, Any]:
    table: dict[str, Any] = {}
    start = functools.partial(driver.start, WORKER, 1, "both", JAX_NUM_CPU_DEVICES="2")

    def timer(job: driver.Job, model: str) -> Callable[[], float]:
        return lambda: job("trace", model, "token mean")[0]

    with start() as now, start(PYTHONPATH=old) as then:
        for model in names:
            times = driver.interleave(
                {"now": timer(now, model), "then": timer(then, model)}, rounds
            )
            table[model] = {"seconds": driver.spread(times["now"])}
            table[model]["against the earlier commit"] = driver.ratio(times["now"], times["then"])
            table[model]["seconds for a further row count"] = now("recount", model, "token mean")[0]
    return table


def main() -> None:
    parser = driver.arguments(__doc__)
    parser.add_argument("--against", default="cac15dd", help="the commit to compare with")
    args = parser.parse_args()
    with package_at(args.against) as old:
        variants, commits, collectives = steps(old, 3 if args.quick else 31)
        traces = tracing(old, ["cnn"] if args.quick else ["deep", "cnn", "gpt"], 3)
    tables = {
        "Time of a step against the first row's": variants,
        f"Time of a step against {args.against}": commits,
        "Compiled collectives": collectives,
        "Tracing and lowering a token mean": traces,
    }
    driver.report("losses", args.out, tables)


if __name__ == "__main__":
    main()
