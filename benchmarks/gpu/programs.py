"""The steps that are compared on GPUs. They are compiled without a GPU, and never run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from benchmarks.workloads import models, networks_jax
from benchmarks.workloads.large_decoders import OPTIMIZER
from dpjax._core.cards import CARDS
from dpjax._inspect import timeline
from dpjax._inspect.compiled import peak_bytes
from dpjax._inspect.hlo import parse
from dpjax._inspect.imagined import QUICK_COMPILE, imagined_mesh
from dpjax._inspect.links import Cluster
from dpjax._runtime.compat import absent_cudnn, has_compiler_option

_IN_LOOPS = {
    "xla_gpu_pipeline_all_reduce": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_enable_pipelined_all_reduce": True,
    "xla_disable_hlo_passes": "dynamic-slice-copy-fusion-async-wrapper",
}
_SMALL = {"xla_gpu_all_reduce_combine_threshold_bytes": 8 << 20}
_EARLY = {
    "xla_gpu_experimental_collective_start_as_early_as_possible": True,
    "xla_gpu_experimental_parallel_collective_overlap_limit": 4,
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
    cluster: Cluster
    peak_bytes: int

    def play(self, bandwidth: float | None = None) -> timeline.Timeline:
        return timeline.play(parse(self.text), self.cluster._replace(bandwidth=bandwidth))


def cluster(hosts: int, per_host: int = 8, card: str = "H100") -> Cluster:
    return Cluster(CARDS[card], hosts * per_host, per_host)


def named(on: Cluster) -> str:
    return f"{on.hosts} x {on.gpus_per_host} {on.card.name}"


def program_for(on: Cluster, lower: Callable[[Mesh], Any]) -> Program:
    """Compiles what `lower` makes of the cluster's mesh."""
    with absent_cudnn(on.card.compute_capability):
        program = lower(imagined_mesh(on.gpus, on.card, on.gpus_per_host)).compile(QUICK_COMPILE)
    return Program(program.as_text(), on, peak_bytes(program))


def tuned(tuning: str) -> dict[str, Any]:
    return {name: x for name, x in TUNINGS[tuning].items() if has_compiler_option(name, x)}


def lowered(
    model: str, mesh: Mesh, variant: str, gpu: bool = True, update: Any = None, **options: Any
) -> Any:
    """`variant` is "dpjax", or "pmean" or "jit" with the name of a tuning after a comma."""
    params = [jax.ShapeDtypeStruct(shape, np.float32) for shape in models.shapes(model)]
    batch = tuple(
        jax.ShapeDtypeStruct((mesh.size * len(x), *x.shape[1:]), x.dtype)
        for x in models.rows(model, 0, gpu)
    )
    if variant == "dpjax":
        init, step = networks_jax.ours(model, update, mesh=mesh, **options)
        return step.lower(jax.eval_shape(init, params), batch)
    state = params, jax.eval_shape((update or networks_jax.optimizer(model)).init, params)
    name, tuning = variant.split(", ")
    return networks_jax.plain(model, name, mesh, tuned(tuning), update).lower(state, batch)


def compiled(model: str, on: Cluster, variant: str, **options: Any) -> Program:
    """The model's step with AdamW, and clipping by the global norm."""
    return program_for(on, lambda mesh: lowered(model, mesh, variant, update=OPTIMIZER, **options))
