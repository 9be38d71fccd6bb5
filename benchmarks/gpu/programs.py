"""The steps that are compared on H100s. They are compiled without a GPU, and never run."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks.workloads import models, networks_jax
from dpjax._inspect import timeline
from dpjax._inspect.explain import peak_bytes
from dpjax._inspect.h100 import QUICK_COMPILE, imagined_mesh
from dpjax._inspect.hlo import parse
from dpjax._runtime.compat import has_compiler_option

_IN_LOOPS = {
    "xla_gpu_pipeline_all_reduce": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_enable_pipelined_all_reduce": True,
    "xla_disable_hlo_passes": "dynamic-slice-copy-fusion-async-wrapper",
}
_SMALL = {"xla_gpu_all_reduce_combine_threshold_bytes": 8 << 20}
_EARLY = {
    "xla_gpu_experimental_collective_start_as_early_as_possible": True,
    "xla_gpu_experimental_parallel_collective_overlap_limit": 2,
}
TUNINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "small buckets": _IN_LOOPS | _SMALL,
    "early starts": _IN_LOOPS | _EARLY,
    "both": _IN_LOOPS | _SMALL | _EARLY,
}
"""XLA's options for plain JAX. Those that dpjax sets are no use without its barriers."""


class Program(NamedTuple):
    text: str
    gpus: int
    peak_bytes: int

    def play(self, bandwidth: float) -> timeline.Timeline:
        return timeline.play(parse(self.text), self.gpus, bandwidth)


def tuned(tuning: str) -> dict[str, Any]:
    return {name: x for name, x in TUNINGS[tuning].items() if has_compiler_option(name, x)}


def lowered(model: str, mesh: Mesh, variant: str, gpu: bool = True, **options: Any) -> Any:
    """`variant` is "dpjax", or "pmean" or "jit" with the name of a tuning after a comma."""
    params = [jax.ShapeDtypeStruct(shape, np.float32) for shape in models.shapes(model)]
    batch = tuple(
        jax.ShapeDtypeStruct((mesh.size * len(x), *x.shape[1:]), x.dtype)
        for x in models.rows(model, 0, gpu)
    )
    if variant == "dpjax":
        init, step = networks_jax.ours(model, mesh=mesh, **options)
        return step.lower(jax.eval_shape(init, params), batch)
    state = params, jax.eval_shape(networks_jax.optimizer(model).init, params)
    name, tuning = variant.split(", ")
    return networks_jax.plain(model, name, mesh, tuned(tuning)).lower(state, batch)


def compiled(model: str, gpus: int, variant: str, **options: Any) -> Program:
    program = lowered(model, imagined_mesh(gpus), variant, **options).compile(QUICK_COMPILE)
    return Program(program.as_text(), gpus, peak_bytes(program))
