"""Devices that XLA can compile for without having them."""

from importlib import resources

from jax.experimental import topologies
from jax.sharding import Mesh

from dpjax._core.checks import check_count
from dpjax._core.topology import AXIS, GPUS_PER_HOST
from dpjax._launch.visible_gpus import has_cuda_plugin

MEMORY_BYTES = 84_942_979_072  # As in h100.txtpb.
QUICK_COMPILE = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}
"""Compiler options for a program that is only read.

They affect the kernels' machine code, and not the schedule.
"""
_MOST_GPUS = 16384


def imagined_mesh(gpus: int) -> Mesh:
    """A mesh of H100s. Programs compile for it, and nothing can be put on it."""
    hosts = -(-check_count("gpus", gpus) // GPUS_PER_HOST)
    if gpus > _MOST_GPUS or (hosts > 1 and gpus % GPUS_PER_HOST):
        raise ValueError(
            f"gpus={gpus} is not valid. Pass at most {GPUS_PER_HOST}, or a multiple of that up to "
            f"{_MOST_GPUS}."
        )
    if not has_cuda_plugin():
        raise RuntimeError(
            "compiling for GPUs needs JAX's CUDA plugin, though no GPU. Install it with "
            "`pip install 'dpjax[explain]'`."
        )
    target = resources.files(__package__).joinpath("h100.txtpb").read_text()
    try:
        cluster = topologies.get_topology_desc(
            platform="cuda", target_config=target, topology=f"{hosts}x1x{gpus // hosts}"
        )
    except NotImplementedError as error:
        raise RuntimeError(
            "JAX's CUDA plugin did not load, since it looks for CUDA's libraries unless told that "
            "there is no GPU. Run the script with JAX_PLATFORMS=cpu."
        ) from error
    return Mesh(cluster.devices, (AXIS,))
