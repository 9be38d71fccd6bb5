"""What XLA must be told for buckets to stay apart, and to travel beside the backward pass."""

import os
import re
from typing import Any

from dpjax._runtime.compat import has_compiler_option

_GPU = {
    "xla_gpu_all_reduce_combine_threshold_bytes": 0,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 0,
    "xla_gpu_all_gather_combine_threshold_bytes": 0,
    "xla_gpu_enable_latency_hiding_scheduler": True,
}
_GPU_WHERE_KNOWN = {
    # Under either name, this moves a layer's all-reduce beside the next round of its scan.
    "xla_gpu_pipeline_all_reduce": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_enable_pipelined_all_reduce": True,
    # The scheduler puts nothing beside XLA's own kernels, which replace NCCL up to 4 MiB.
    "xla_gpu_experimental_use_collective_kernels": "",
}


def compiler_options(platform: str) -> dict[str, Any]:
    """The options for one compiled step. Whatever the user set in XLA_FLAGS wins."""
    flags = os.environ.get("XLA_FLAGS", "")
    if platform == "cpu":
        theirs = re.findall(r"--xla_disable_hlo_passes=['\"]?([\w,.-]+)", flags)
        return {"xla_disable_hlo_passes": ",".join([*theirs[-1:], "cpu-all-reduce-combiner"])}
    if platform not in ("gpu", "cuda"):
        return {}
    ours = _GPU | dict(item for item in _GPU_WHERE_KNOWN.items() if has_compiler_option(*item))
    return {name: value for name, value in ours.items() if f"--{name}" not in flags}
