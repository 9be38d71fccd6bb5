"""What XLA must be told for buckets to stay apart, and to overlap with the backward pass."""

import os
import re
from typing import Any

import jax
from jax import lax
from jax.extend import core

from dpjax._core.topology import GPUS_PER_HOST
from dpjax._jaxpr.primitives import equations
from dpjax._runtime.compat import computes_on_host, has_compiler_option

SCHEDULING_SWITCH = "DPJAX_SCHEDULING"
MOST_IN_FLIGHT = 4
"""The most collectives that have started and are not yet waited for. They run one at a time."""
SHARDED_LAYERS = "dpjax_sharded_layers"
"""The named scope of a scan over sharded layers whose gradients dpjax has scheduled."""
_GPU = {
    "xla_gpu_all_reduce_combine_threshold_bytes": 0,
    "xla_gpu_reduce_scatter_combine_threshold_bytes": 0,
    "xla_gpu_all_gather_combine_threshold_bytes": 0,
    "xla_gpu_enable_latency_hiding_scheduler": True,
    # The scheduler puts nothing beside XLA's own kernels, which replace NCCL up to 4 MiB.
    "xla_gpu_experimental_use_collective_kernels": "",
}
_EARLY_STARTS = {
    "xla_gpu_experimental_collective_start_as_early_as_possible": True,
    "xla_gpu_experimental_parallel_collective_overlap_limit": MOST_IN_FLIGHT,
    # This estimator assumes NVLink, and makes the collectives that it thinks short block.
    "xla_gpu_enable_analytical_sol_latency_estimator": False,
}
_LATE_STARTS = {
    # Under either name, this moves a layer's all-reduce beside the next round of its scan.
    "xla_gpu_pipeline_all_reduce": "COLLECTIVE_PIPELINING_MODE_ON",
    "xla_gpu_enable_pipelined_all_reduce": True,
}
_ONE_AT_A_TIME = {
    "xla_gpu_experimental_parallel_collective_overlap_limit": 1,
    "xla_gpu_enable_while_loop_double_buffering": False,
}
_KINDS = ("all_gather", "reduce_scatter", "all_reduce")
_ON = "COLLECTIVE_PIPELINING_MODE_ON"
_SHARDED_PARAMS = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_experimental_use_collective_kernels": "",
    # Under either name, these gather the next layer, and reduce the last one, beside this one.
    **{f"xla_gpu_pipeline_{kind}": _ON for kind in _KINDS},
    **{f"xla_gpu_enable_pipelined_{kind}": True for kind in _KINDS},
    "xla_gpu_enable_while_loop_double_buffering": True,
    "xla_gpu_enable_all_gather_combine_by_dim": False,
    "xla_gpu_enable_reduce_scatter_combine_by_dim": False,
    "xla_gpu_enable_triton_gemm": False,
}
_HYBRID = {
    # The sum across groups then moves with the reduce-scatter before it. Pipelined by itself, it
    # would keep that one where it is.
    "xla_gpu_pipeline_all_reduce": "COLLECTIVE_PIPELINING_MODE_OFF",
    "xla_gpu_enable_pipelined_all_reduce": False,
}


def scheduling_is_on() -> bool:
    value = os.environ.get(SCHEDULING_SWITCH, "").strip().lower()
    if value not in ("", "1", "true", "on", "0", "false", "off"):
        raise ValueError(f"{SCHEDULING_SWITCH}={value} is not valid. Set it to 0 or 1.")
    return value not in ("0", "false", "off")


def starts_early() -> bool:
    """Whether XLA can be told to start each collective as soon as its operands exist."""
    return scheduling_is_on() and all(has_compiler_option(*x) for x in _EARLY_STARTS.items())


def _allowed(wanted: dict[str, Any]) -> dict[str, Any]:
    flags = os.environ.get("XLA_FLAGS", "")
    return {k: x for k, x in wanted.items() if f"--{k}" not in flags and has_compiler_option(k, x)}


def safe_for(options: dict[str, Any], jaxpr: Any) -> dict[str, Any]:
    """`options`, with one collective in flight and no double buffering if the program needs that.

    Copies to the host and ragged all-to-alls write memory beside other kernels. They get XLA's
    default schedule, because a fault in an experimental one would corrupt values with no error.
    """

    def is_at_risk(eqn: core.JaxprEqn) -> bool:
        spaces = (getattr(x.aval, "memory_space", None) for x in (*eqn.invars, *eqn.outvars))
        # A sharding in a parameter, as of an inner `jit`, moves a value and leaves its type alone.
        params = jax.tree.leaves(list(eqn.params.values()))
        kinds = (getattr(x, "memory_kind", None) for x in params)
        names_host = not {"pinned_host", "unpinned_host"}.isdisjoint(kinds)
        offloads = jax.memory.Space.Host in spaces or names_host or computes_on_host(eqn)
        return offloads or eqn.primitive is lax.ragged_all_to_all_p

    is_for_gpus = any(name.startswith("xla_gpu") for name in options)
    if not (is_for_gpus and any(map(is_at_risk, equations(jaxpr)))):
        return options
    kept = {name: value for name, value in options.items() if name not in _EARLY_STARTS}
    return _allowed(_LATE_STARTS) | kept | _allowed(_ONE_AT_A_TIME)


def for_program(options: dict[str, Any], jaxpr: Any) -> dict[str, Any]:
    """`options`, with early starts if scanned layers add their sharded gradients in float32.

    XLA pipelines a reduce-scatter by itself, but not the all-to-all that then takes its place.
    Unrolled layers must not start early: all their gathers would, and the model be whole.
    """
    scans = (eqn for eqn in equations(jaxpr) if eqn.primitive is lax.scan_p)
    is_sharded = options.get("xla_gpu_enable_while_loop_double_buffering")
    if is_sharded and any(SHARDED_LAYERS in str(eqn.source_info.name_stack) for eqn in scans):
        # A layer's gathers become one, which leaves places in flight for its gradients.
        whole_layers = {"xla_gpu_all_gather_combine_threshold_bytes": (1 << 31) - 1}
        return options | _allowed(_EARLY_STARTS | whole_layers)
    return options


def compiler_options(
    platform: str, sharded_over: int | None = None, hybrid: bool = False
) -> dict[str, Any]:
    """The options for one compiled step. Whatever the user set in XLA_FLAGS wins.

    `sharded_over` is the number of devices in a group, if the parameters are sharded.
    """
    flags = os.environ.get("XLA_FLAGS", "")

    def without(*names: str) -> dict[str, str]:
        theirs = re.findall(r"--xla_disable_hlo_passes=['\"]?([\w,.-]+)", flags)
        return {"xla_disable_hlo_passes": ",".join([*theirs[-1:], *names])}

    if platform == "cpu":
        return without("cpu-all-reduce-combiner")
    if platform not in ("gpu", "cuda") or not scheduling_is_on():
        return {}
    wanted = _GPU | (_EARLY_STARTS if starts_early() else _LATE_STARTS)
    # This pass makes the collectives inside a scan block.
    passes = ["dynamic-slice-copy-fusion-async-wrapper"]
    if sharded_over:
        # There are no buckets, so XLA combines a layer's collectives. Many GPUs need larger ones.
        size = 1 << 27 if sharded_over <= GPUS_PER_HOST else 1 << 30
        wanted = _SHARDED_PARAMS | {f"xla_gpu_{x}_combine_threshold_bytes": size for x in _KINDS}
        wanted |= _HYBRID if hybrid else {}
        passes.append("rematerialization")
    return _allowed(wanted) | without(*passes)
