"""How much of the gradient XLA overlaps on eight H100s. It compiles, and needs no GPU."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks.harness import driver
from benchmarks.workloads import models, networks_jax
from dpjax._inspect.h100 import imagined_mesh
from dpjax._inspect.hlo import compiled_collectives, overlapped

TUNED = {
    f"plain JAX, scheduler on, combining {size} MiB": {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        "xla_gpu_all_reduce_combine_threshold_bytes": size << 20,
    }
    for size in (8, 32)
}


def lowered(model: str, mesh: Mesh, options: dict[str, Any] | None, gpu: bool = True) -> Any:
    """dpjax's step, or with `options` for the compiler the step by `pmean`."""
    params = [jax.ShapeDtypeStruct(shape, np.float32) for shape in models.shapes(model)]
    batch = tuple(
        jax.ShapeDtypeStruct((mesh.size * len(x), *x.shape[1:]), x.dtype)
        for x in models.rows(model, 0, gpu)
    )
    if options is None:
        init, step = networks_jax.ours(model, mesh=mesh)
        return step.lower(jax.eval_shape(init, params), batch)
    state = params, jax.eval_shape(networks_jax.optimizer(model).init, params)
    return networks_jax.plain(model, "pmean", mesh, options).lower(state, batch)


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    mesh, shares = imagined_mesh(8), {}
    for model in ["gpt"] if args.quick else ["gpt", "gpt-2", "resnext"]:
        shares[model] = {
            name: overlapped(
                compiled_collectives(lowered(model, mesh, options).compile().as_text())
            )
            for name, options in {"dpjax": None, "plain JAX": {}, **TUNED}.items()
        }
    tables = {"Share of the bytes beside a product or convolution": shares}
    driver.report("schedules", args.out, tables, versions=[f"jax {jax.__version__}"])


if __name__ == "__main__":
    main()
