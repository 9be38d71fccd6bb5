"""Devices that XLA can compile for without having them."""

from jax.experimental import topologies
from jax.sharding import Mesh

from dpjax._core.checks import check_count
from dpjax._core.topology import AXIS, GPUS_PER_HOST
from dpjax._launch.resources import has_cuda_plugin

_MOST_GPUS = 16384
_NAME = "NVIDIA H100 80GB HBM3"
# The card's published figures, under the names of XLA's GpuDeviceInfoProto.
_CARD = {
    "name": f'"{_NAME}"',
    "cuda_compute_capability": "{major: 9 feature_extension: ACCELERATED_FEATURES}",
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "fpus_per_core": 128,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "shared_memory_per_core": 228 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "device_interconnect_info": "{active_links: 18}",
    "driver_version": '"13.0.0"',
    "runtime_version": '"12.8.0"',
    "dnn_version": '"9.10.0"',
}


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
    card = " ".join(f"{name}: {value}" for name, value in _CARD.items())
    target = (
        f'gpu_device_info {{{card}}} platform_name: "CUDA" device_description_str: "{_NAME}" '
        "dnn_version_info {major: 9 minor: 10}"
    )
    cluster = topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"{hosts}x1x{gpus // hosts}"
    )
    return Mesh(cluster.devices, (AXIS,))
