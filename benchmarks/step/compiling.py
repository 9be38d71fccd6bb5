"""Seconds to trace and compile a step of many leaves, beside plain JAX."""

import functools
import time
from typing import Any

import jax
from jax.sharding import Mesh

import dpjax
from benchmarks.gpu.programs import lowered
from benchmarks.harness import driver
from benchmarks.workloads import models
from dpjax._inspect.imagined import imagined_mesh


def seconds(model: str, mesh: Mesh, variant: str) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    lowered(model, mesh, variant).compile()
    return time.perf_counter() - start


def main() -> None:
    parser = driver.arguments(__doc__)
    parser.add_argument("--gpus", type=int, help="compile for that many H100s, without a GPU")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", 2)
    mesh = imagined_mesh(args.gpus) if args.gpus else dpjax.init().mesh
    names = [f"{leaves} leaves" for leaves in ([200] if args.quick else [200, 600, 2000])]
    models.WIDTHS.update({name: [64] * (int(name.split()[0]) // 2 + 1) for name in names})
    seconds("wide", mesh, "dpjax")  # Imports, and the compiler's own start, are not counted.
    table: dict[str, Any] = {}
    for model in names:
        variants = {"dpjax": "dpjax", "plain JAX": "pmean, default"}
        timers = {name: functools.partial(seconds, model, mesh, x) for name, x in variants.items()}
        times = driver.interleave(timers, 3)
        table[model] = {name: driver.spread(values) for name, values in times.items()}
        table[model]["ratio"] = driver.ratio(*times.values())
    name = "compiling-for-gpus" if args.gpus else "compiling"
    driver.report(name, args.out, {"Trace and compile, s": table})


if __name__ == "__main__":
    main()
