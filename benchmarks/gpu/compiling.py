"""Seconds to trace and compile decoders for 8 H100s, beside plain `jit`. It needs no GPU."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.gpu import programs, sharded
from benchmarks.harness import driver

GPUS = 8


def seconds(build: Callable[[], Any]) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    build()
    return time.perf_counter() - start


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    cases: dict[str, list[Callable[[], Any]]] = {}
    for model in ["scanned"] if args.quick else ["scanned", "decoder"]:
        build = functools.partial(programs.compiled, model, programs.cluster(1, GPUS))
        cases[model] = [functools.partial(build, x) for x in ("dpjax", "jit, default")]
    for model in [] if args.quick else ["7B", "unrolled"]:
        build = functools.partial(sharded.compiled, model, GPUS, GPUS)
        cases[f"{model}, shard_params"] = [
            functools.partial(build, x) for x in ("dpjax", "jit, tuned, by inputs")
        ]
    seconds(cases["scanned"][0])  # Imports, and the compiler's own start, are not counted.
    table: dict[str, Any] = {}
    for name, (ours, theirs) in cases.items():
        timers = {
            "dpjax": functools.partial(seconds, ours),
            "plain jit": functools.partial(seconds, theirs),
        }
        times = driver.interleave(timers, 3)
        table[name] = {variant: driver.spread(values) for variant, values in times.items()}
        table[name]["ratio"] = driver.ratio(*times.values())
    driver.report("compiling-decoders", args.out, {"Trace and compile, s": table})


if __name__ == "__main__":
    main()
