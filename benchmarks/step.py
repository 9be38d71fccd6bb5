"""Step time of dpjax beside hand-written JAX and PyTorch DDP, on processes pinned to a core."""

import contextlib
import functools
import statistics
from collections import defaultdict
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import fastest, ratio, spread

STEPS = {"deep": 30, "wide": 3, "cnn": 6}  # For each timing: about a quarter of a second.
PLAIN = ["pmean", "jit"]
DDP = ["DDP 4 MB", "DDP 25 MB", "DDP 100 MB"]
PSUM = "dpjax by psum alone"
OURS = "dpjax, dpjax run"
# For each job: its workers' module, their settings, and the variants that it times.
JOBS = {
    "dpjax run": ("step_jax", "dpjax run", ["no communication", "pmean", "dpjax", "jit", PSUM]),
    "default": ("step_jax", "default", [*PLAIN, "dpjax"]),
    "allocator": ("step_jax", "allocator", ["dpjax"]),
    "scheduler": ("step_jax", "scheduler", ["dpjax"]),
    "small pages": ("step_jax", "dpjax run", ["dpjax"]),
    "one device": ("step_jax", "both", ["jit", "dpjax"]),
    "torch, both": ("step_torch", "both", [*DDP, "alone"]),
    "torch, default": ("step_torch", "default", DDP[1:2]),
}


def measure(model: str, jobs: dict[str, harness.Job], rounds: int) -> dict[str, dict[str, Any]]:
    counters = defaultdict(list)

    def time(job: str, variant: str) -> float:
        results = jobs[job]("time", variant, STEPS[model])
        counters[f"{variant}, {job}"].append(results[0])
        return max(result["ms"] for result in results)

    timers, expected, errors = {}, {}, [0.0]
    for job in jobs:
        for variant in JOBS[job][2]:
            options = [{"bucket_bytes": 4 << 20}] if variant == PSUM else []
            params = jobs[job]("build", model, variant, *options)[0]
            if variant not in ("no communication", "alone"):
                first = expected.setdefault(job == "one device", params)
                errors += [float(np.abs(a - b).max()) for a, b in zip(params, first, strict=True)]
                if not np.max(errors) < 1e-4:
                    raise SystemExit(f"{model}: {variant}, {job} ends {max(errors):.1e} off")
            timers[f"{variant}, {job}"] = functools.partial(time, job, variant)
    times = harness.interleave(timers, rounds)
    memory_before = jobs["dpjax run"]("memory")[0]

    def against(names: list[str], ours: str = OURS, close: bool = False) -> dict[str, float]:
        best = fastest(times, names)
        # A difference of a few percent needs more rounds, with the two side by side.
        own = (
            harness.interleave({n: timers[n] for n in (ours, best)}, 3 * rounds) if close else times
        )
        return ratio(own[ours], own[best])

    ratios = {
        "best plain JAX, started the usual way": against([f"{v}, default" for v in PLAIN]),
        "best plain JAX, same settings": against([f"{v}, dpjax run" for v in PLAIN], close=True),
        "no communication": against(["no communication, dpjax run"]),
        "plain jit, both on one device": against(["jit, one device"], "dpjax, one device", True),
    }
    if ddp := [name for name in times if name.startswith("DDP")]:
        ratios["best PyTorch DDP"] = against(ddp)
    memory = {v: jobs["dpjax run"]("peak", v)[0] for v in ["dpjax", *PLAIN]}
    memory["resident growth while timing"] = jobs["dpjax run"]("memory")[0] - memory_before
    tables = {"dpjax's time against": ratios, "Memory, MB": memory}
    tables["Step, ms"] = {name: spread(values) for name, values in times.items()}
    for counter in ("page faults", "preemptions"):
        tables[f"For each step, {counter}"] = {
            name: statistics.median(result[counter] for result in results)
            for name, results in counters.items()
            if name.startswith("dpjax")
        }
    return tables | {"Agreement": {"largest difference in a parameter": max(errors)}}


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("-n", type=int, default=2, help="processes")
    parser.add_argument("--models", nargs="+", choices=list(STEPS), default=list(STEPS))
    args = parser.parse_args()
    tables: dict[str, dict[str, Any]] = defaultdict(dict)
    with contextlib.ExitStack() as stack:
        jobs = {}
        for name, (module, settings, _) in JOBS.items():
            extra = {"python": args.torch} if "torch" in module else {}
            extra |= {"GLIBC_TUNABLES": ""} if name == "small pages" else {}
            if extra.get("python") != "none":
                processes = 1 if name == "one device" else args.n
                job = harness.start(f"benchmarks.{module}", processes, settings, **extra)
                jobs[name] = stack.enter_context(job)
        for model in args.models:
            for title, column in measure(model, jobs, 3 if args.quick else 9).items():
                tables[title][model] = column
        versions = sorted({job("version")[0] for job in jobs.values()})
    harness.report("step", args.out, tables, processes=args.n, versions=versions)


if __name__ == "__main__":
    main()
