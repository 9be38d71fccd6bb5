"""Building the variants of one model's step in several jobs, and timing them in turn."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from benchmarks.harness import driver

# For each timing: about a quarter of a second on a core.
STEPS = {"deep": 30, "wide": 3, "cnn": 6, "gpt": 1, "resnext": 1, "gpt-2": 1}
# SE-ResNeXt amplifies rounding (see docs/benchmarks.md), and GPT-2 computes in bfloat16.
_TOLERANCES = {"resnext": 0.2, "gpt-2": 0.05}
_UNLIKE = ("no communication", "alone", "sockets", "forward", "gradient")


class Race:
    """Variants are named "<variant>, <job>". All that should agree are checked to."""

    def __init__(self, model: str) -> None:
        self.model, self.error = model, 0.0
        self.timers: dict[str, Any] = {}
        self.counters: dict[str, list[dict[str, float]]] = defaultdict(list)
        self._expected: dict[int, np.ndarray] = {}

    def enter(self, name: str, job: driver.Job, variant: str, **options: Any) -> None:
        moved = job("build", self.model, variant, *([options] if options else []))[0]
        if variant not in _UNLIKE and not options.get("compression"):
            first = self._expected.setdefault(len(job.workers), moved)
            error = float(np.linalg.norm(moved - first) / np.linalg.norm(first))
            self.error = max(self.error, error)
            if not error < _TOLERANCES.get(self.model, 0.01):
                raise SystemExit(f"{self.model}: {variant}, {name} ends {error:.1%} off")
        self.timers[f"{variant}, {name}"] = functools.partial(self._time, name, job, variant)

    def run(self, rounds: int, names: Sequence[str] = ()) -> dict[str, list[float]]:
        return driver.interleave({name: self.timers[name] for name in names or self.timers}, rounds)

    def _time(self, name: str, job: driver.Job, variant: str) -> float:
        results = job("time", variant, STEPS[self.model] * (10 if driver.GPUS else 1))
        self.counters[f"{variant}, {name}"].append(results[0])
        return max(result["ms"] for result in results)


def overhead(times: Mapping[str, Sequence[float]], name: str, without: str) -> list[float]:
    return [a - b for a, b in zip(times[name], times[without], strict=True)]


def overheads(times: Mapping[str, Sequence[float]], job: str) -> dict[str, dict[str, float]]:
    """What communication adds to each library's best step, within each round."""
    sides = {
        "dpjax": ([f"dpjax, {job}"], f"no communication, {job}"),
        "plain JAX": ([f"pmean, {job}", f"jit, {job}"], f"no communication, {job}"),
        "PyTorch DDP": ([name for name in times if name.startswith("DDP")], "alone, torch"),
    }
    table = {
        library: driver.spread(overhead(times, driver.fastest(times, present), without))
        for library, (names, without) in sides.items()
        if without in times and (present := [name for name in names if name in times])
    }
    if f"sockets, {job}" in times:
        table["bare sockets"] = driver.spread(times[f"sockets, {job}"])
    return table
