"""What unmodified losses cost: in the step, and in tracing beside an earlier commit."""

import functools
import os
import subprocess
import tempfile
from typing import Any

import numpy as np

from benchmarks.harness import driver, race

WORKER = "benchmarks.losses.jax_worker"
# Each is timed against the first. The second is the same program again, which shows the noise.
TOKENS = ["weights", "weights again", "token mean", "token mean and penalty"]
STEPS = {"gpt": TOKENS, "cnn": ["dpjax's BatchNorm", "Flax's BatchNorm"]}


def steps(rounds: int) -> dict[str, Any]:
    table: dict[str, Any] = {}
    with driver.start(WORKER, 2) as job:
        for model, variants in STEPS.items():
            first, *others = (job("build", model, variant)[0] for variant in variants)
            if any(np.linalg.norm(x - first) > 1e-3 * np.linalg.norm(first) for x in others):
                raise SystemExit(f"{model}: the variants train differently")
            timers = {variant: job.timer(variant, race.STEPS[model]) for variant in variants}
            times = driver.interleave(timers, rounds)
            base = times[variants[0]]
            table[model] = {f"{variants[0]}, ms": driver.spread(base)}
            table[model] |= {name: driver.ratio(times[name], base) for name in variants[1:]}
    return table


def tracing(commit: str, names: list[str], rounds: int) -> dict[str, Any]:
    table: dict[str, Any] = {}
    start = functools.partial(driver.start, WORKER, 1, "both", JAX_NUM_CPU_DEVICES="2")
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", commit, "dpjax"], cwd=driver.ROOT)
        subprocess.run(["tar", "-xC", old], input=archive, check=True)
        with start() as now, start(PYTHONPATH=f"{old}{os.pathsep}{driver.ROOT}") as then:
            for model in names:

                def timer(job: driver.Job, variant: str, model: str = model) -> Any:
                    return lambda: job("trace", model, variant)[0]

                timers = {"then": timer(then, "weights")}
                timers |= {name: timer(now, name) for name in ("weights", *TOKENS[2:])}
                if model == "cnn":
                    timers["Flax's BatchNorm"] = timer(now, "Flax's BatchNorm")
                times = driver.interleave(timers, rounds)
                base = times.pop("then")
                table[model] = {f"{commit}, s": driver.spread(base)}
                table[model] |= {name: driver.ratio(own, base) for name, own in times.items()}
    return table


def main() -> None:
    parser = driver.arguments(__doc__)
    parser.add_argument("--against", default="07e4b7a", help="the commit to compare tracing with")
    args = parser.parse_args()
    names = ["cnn"] if args.quick else ["deep", "cnn", "gpt"]
    tables = {
        "Time of a step against the first row's": steps(3 if args.quick else 31),
        "Tracing and lowering against the first row's": tracing(args.against, names, 3),
    }
    driver.report("losses", args.out, tables)


if __name__ == "__main__":
    main()
