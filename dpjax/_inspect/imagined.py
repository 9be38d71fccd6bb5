"""Devices that XLA can compile for without having them."""

import string
from importlib import resources

from jax.experimental import topologies
from jax.sharding import Mesh

from dpjax._core.cards import CARDS, Card
from dpjax._core.checks import check_count
from dpjax._core.topology import AXIS, GPUS_PER_HOST
from dpjax._launch.visible_gpus import has_cuda_plugin

QUICK_COMPILE = {
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
    "xla_gpu_mock_custom_calls": True,
}
"""Compiler options for a program that is only read.

They affect the kernels' machine code, and not the schedule. The last lets XLA accept the kernels
that `compat.absent_cudnn` has renamed.
"""
MOST_GPUS = 16384


def imagined_mesh(
    gpus: int, card: Card = CARDS["H100"], gpus_per_host: int = GPUS_PER_HOST
) -> Mesh:
    """A mesh of absent GPUs. Programs compile for it, and nothing can be put on it."""
    gpus_per_host = check_count("gpus_per_host", gpus_per_host)
    hosts = -(-check_count("gpus", gpus) // gpus_per_host)
    if gpus > MOST_GPUS or (hosts > 1 and gpus % gpus_per_host):
        raise ValueError(
            f"gpus={gpus} is not valid with gpus_per_host={gpus_per_host}. Pass at most "
            f"{gpus_per_host}, or a multiple of that up to {MOST_GPUS}."
        )
    if not has_cuda_plugin():
        raise RuntimeError(
            "compiling for GPUs needs JAX's CUDA plugin, though no GPU. Install it with "
            "`pip install 'dpjax[explain]'`."
        )
    try:
        cluster = topologies.get_topology_desc(
            platform="cuda", target_config=_target(card), topology=f"{hosts}x1x{gpus // hosts}"
        )
    except NotImplementedError as error:
        raise RuntimeError(
            "JAX's CUDA plugin did not load, since it looks for CUDA's libraries unless told that "
            "there is no GPU. Run the script with JAX_PLATFORMS=cpu."
        ) from error
    return Mesh(cluster.devices, (AXIS,))


def _target(card: Card) -> str:
    major, minor = card.compute_capability
    figures = card._asdict() | {
        "major": major,
        "minor": minor,
        "extension": "ACCELERATED_FEATURES" if major >= 9 else "NONE",
        "memory_bandwidth": int(card.memory_bandwidth),
        "shared_memory_per_block": card.shared_memory - 1024,  # CUDA keeps the rest.
    }
    template = resources.files(__package__).joinpath("target.txtpb").read_text()
    return string.Template(template).substitute(figures)
