"""What dpjax knows about JAX's primitives.

An interpreter must treat a primitive that is in none of these sets as able to do anything.
"""

from typing import Any

from jax.extend import core

from dpjax._world.compat import hidden_jaxprs, remat_params
from dpjax._world.join import AXIS


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _names("""
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma population_count
    pow real reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan
    tanh tanpi xor zeta
""")
"""Each entry of the result comes from the same entry of each operand."""

IDENTITIES = _names("""
    device_put layout_constraint name optimization_barrier pvary reshard sharding_constraint stage
    with_memory_space_constraint xla_metadata_value
""")
"""Result i is operand i."""

REARRANGING = _names("""
    broadcast_in_dim reshape rev slice split squeeze tile transpose unstack
""")
"""They move or repeat the entries of one operand, and compute nothing."""

RANDOM = _names("""
    philox2x32 philox4x32 random_bits random_clone random_fold_in random_gamma random_gamma_grad
    random_poisson random_seed random_split random_unwrap random_wrap threefry2x32 threefry4x32
""")
"""Elementwise, but for axes that they add or remove at the end."""

MATRIX_FUNCTIONS = _names("""
    cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
    symmetric_product tridiagonal
""")
"""They work on the first operand's last two axes, and the axes before those are a batch."""

CUMULATIVE = _names("cumlogsumexp cummax cummin cumprod cumsum")

WINDOWED = _names("""
    reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add
    select_and_scatter select_and_scatter_add
""")

REDUCTIONS: dict[str, str | None] = {
    **dict.fromkeys(("reduce_sum", "psum", "psum_invariant"), "sum"),
    **dict.fromkeys(("reduce_max", "reduce_or", "pmax"), "max"),
    **dict.fromkeys(("reduce_min", "reduce_and", "pmin"), "min"),
    **dict.fromkeys(("reduce_prod", "reduce_xor", "argmax", "argmin"), None),
}
"""Over the parameter `axes`, and how results on parts of an axis combine, if dpjax can do it.

Under `vmap`, a collective over the mapped axis becomes such a reduction.
"""

SCATTERS: dict[str, str | None] = {
    **dict.fromkeys(("scatter-add", "scatter-sub"), "sum"),
    **dict.fromkeys(("scatter", "scatter-mul"), None),
    "scatter-max": "max",
    "scatter-min": "min",
}
"""And how scatters of parts of the updates combine."""

FUSED_ATTENTION = _names("""
    dot_product_attention_fp8_fwd_wrapper dot_product_attention_fwd_wrapper
""")
"""cuDNN's, whose operands and results start with the batch axis."""

CUSTOM_DERIVATIVES = _names("custom_jvp_call custom_vjp_call")

PLAIN_CALLS = _names("call closed_call eval_jaxpr jit")
"""Calls that can be replaced by the jaxpr inside them."""

_CALLS = {
    **dict.fromkeys(("jit", "composite", "xla_metadata_call"), "jaxpr"),
    **dict.fromkeys(("call", "closed_call", "eval_jaxpr", *CUSTOM_DERIVATIVES), "call_jaxpr"),
    "custom_vmap_call": "call",
}


def callee(eqn: core.JaxprEqn) -> Any:
    """The jaxpr that computes the equation's results from its operands, if there is one."""
    if remat := remat_params(eqn):
        return remat["jaxpr"]
    return eqn.params.get(_CALLS.get(eqn.primitive.name, ""))


def inner_jaxprs(eqn: core.JaxprEqn) -> list[Any]:
    return [*core.jaxprs_in_params(eqn.params), *hidden_jaxprs(eqn)]


def is_collective(eqn: core.JaxprEqn) -> bool:
    """Whether it names the data axis, as every collective and `axis_index` do."""
    axes = eqn.params.get("axes", eqn.params.get("axis_name"))
    return AXIS in axes if isinstance(axes, tuple) else isinstance(axes, str) and axes == AXIS


def is_ref(atom: Any) -> bool:
    """Whether a variable is a mutable `jax.Ref`."""
    return hasattr(atom.aval, "inner_aval")
