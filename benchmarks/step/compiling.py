"""Seconds to trace and compile a step of many leaves, beside plain JAX."""

import functools
import time
from typing import Any

import jax

import dpjax
from benchmarks.gpu.schedules import lowered
from benchmarks.harness import driver
from benchmarks.workloads import models


def seconds(model: str, options: dict[str, Any] | None) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    lowered(model, dpjax.init().mesh, options, bool(driver.GPUS)).compile()
    return time.perf_counter() - start


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    names = [f"{leaves} leaves" for leaves in ([200] if args.quick else [200, 600, 2000])]
    models.WIDTHS.update({name: [64] * (int(name.split()[0]) // 2 + 1) for name in names})
    table: dict[str, Any] = {}
    for model in names:
        variants = {"dpjax": None, "plain JAX": {}}
        timers = {name: functools.partial(seconds, model, o) for name, o in variants.items()}
        times = driver.interleave(timers, 2)
        table[model] = {name: driver.spread(values) for name, values in times.items()}
        table[model]["ratio"] = driver.ratio(*times.values())
    driver.report("compiling", args.out, {"Trace and compile, s": table})


if __name__ == "__main__":
    main()
