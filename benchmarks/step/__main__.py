"""Step time of dpjax beside hand-written JAX and PyTorch DDP, on one host."""

import contextlib
import statistics
from collections import defaultdict
from typing import Any

from benchmarks.harness import driver
from benchmarks.harness.driver import fastest, ratio, spread
from benchmarks.harness.race import STEPS, Race, overheads

DDP = ["DDP 4 MB", "DDP 25 MB", "DDP 100 MB"]
OURS = "dpjax, dpjax run"
# For each job: its workers' module, their settings, and the variants that it times.
JOBS = {
    "dpjax run": (
        "jax_worker",
        "dpjax run",
        ["no communication", "pmean", "dpjax", "jit", "sockets"],
    ),
    "torch": ("torch_worker", "both", [*DDP, "alone"]),
}
# These tell where the gain comes from, on the small models.
MORE = {
    "default": ("jax_worker", "default", ["pmean", "jit", "dpjax"]),
    "allocator": ("jax_worker", "allocator", ["dpjax"]),
    "scheduler": ("jax_worker", "scheduler", ["dpjax"]),
    "one device": ("jax_worker", "both", ["jit", "dpjax"]),
}
SMALL = ["deep", "wide", "cnn"]


def wanted(model: str, variant: str, processes: int) -> bool:
    if variant == "sockets":
        return processes == 2 and not driver.GPUS
    # Under jit, BatchNorm would be synchronised. More copies of the model would fill the memory.
    # Without communication XLA compiles this model to a slower program, which is no baseline.
    return model != "resnext" or variant not in ("jit", DDP[0], DDP[2], "no communication")


def measure(model: str, jobs: dict[str, driver.Job], rounds: int) -> dict[str, dict[str, Any]]:
    race = Race(model)
    for name, job in jobs.items():
        for variant in (JOBS | MORE)[name][2]:
            if wanted(model, variant, len(job.workers)):
                race.enter(name, job, variant)
    times = race.run(rounds)
    memory_before = jobs["dpjax run"]("memory")[0]

    def against(*names: str, ours: str = OURS, close: bool = False) -> dict[str, float] | None:
        if not (present := [name for name in names if name in times]):
            return None
        best = fastest(times, present)
        # A difference of a few percent needs more rounds, with the two side by side.
        own = race.run(3 * rounds, (ours, best)) if close and model != "resnext" else times
        return ratio(own[ours], own[best])

    ratios = {
        "best plain JAX, started the usual way": against("pmean, default", "jit, default"),
        "best plain JAX, same settings": against("pmean, dpjax run", "jit, dpjax run", close=True),
        "best PyTorch DDP": against(*(f"{variant}, torch" for variant in DDP)),
        "no communication": against("no communication, dpjax run"),
        "plain jit, on one device": against(
            "jit, one device", ours="dpjax, one device", close=True
        ),
    }
    tables: dict[str, dict[str, Any]] = {"dpjax's time against": ratios}
    tables["Step, ms"] = {name: spread(values) for name, values in times.items()}
    tables["Overhead, ms"] = overheads(times, "dpjax run")
    tables["First steps, s"] = {v: jobs["dpjax run"]("start_up", v)[0] for v in ("dpjax", "pmean")}
    if model in SMALL:
        memory = {v: jobs["dpjax run"]("peak", v)[0] for v in ("dpjax", "pmean", "jit")}
        memory["resident growth while timing"] = jobs["dpjax run"]("memory")[0] - memory_before
        tables["Memory, MB"] = memory
    for counter in ("page faults", "preemptions"):
        tables[f"For each step, {counter}"] = {
            name: statistics.median(result[counter] for result in results)
            for name, results in race.counters.items()
            if name.startswith("dpjax")
        }
    return tables | {"Agreement": {"largest relative difference in the first steps": race.error}}


def main() -> None:
    parser = driver.arguments(__doc__)
    parser.add_argument("-n", type=int, default=driver.GPUS or 2, help="processes")
    parser.add_argument("--models", nargs="+", choices=list(STEPS))
    args = parser.parse_args()
    tables: dict[str, dict[str, Any]] = defaultdict(dict)
    versions = set()
    for model in args.models or (["deep", "gpt"] if args.quick else [*SMALL, "gpt", "resnext"]):
        with contextlib.ExitStack() as stack:
            jobs, more = {}, model in SMALL and not args.quick and not driver.GPUS
            for name, (module, settings, _) in (JOBS | MORE if more else JOBS).items():
                extra: Any = {"python": args.torch} if name == "torch" else {}
                if extra.get("python") != "none":
                    processes = 1 if name == "one device" else args.n
                    job = driver.start(f"benchmarks.step.{module}", processes, settings, **extra)
                    jobs[name] = stack.enter_context(job)
            rounds = 3 if args.quick else 5 if model == "resnext" else 9
            for title, column in measure(model, jobs, rounds).items():
                tables[title][model] = column
            versions |= {job("version")[0] for job in jobs.values()}
    driver.report("step", args.out, tables, processes=args.n, versions=sorted(versions))


if __name__ == "__main__":
    main()
