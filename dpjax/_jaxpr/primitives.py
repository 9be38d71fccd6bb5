"""The one table of JAX's primitives, for every interpreter.

An interpreter recognises a single primitive by its public object, as in `eqn.primitive is
lax.scan_p`, and a kind of them by a set here, as in `eqn.primitive.name in ELEMENTWISE`. It must
treat a primitive that is in none of these sets as able to do anything.

The sets are built from JAX's public objects: the word `scatter_add` stands for `lax.scatter_add_p`.
They hold the objects' names, because JAX exports no object for a few, which `compat` lists.
"""

from collections.abc import Iterator
from typing import Any

import jax
from jax import lax
from jax.extend import core
from jax.extend.core import primitives as extended

from dpjax._core.topology import AXIS
from dpjax._runtime.compat import (
    UNEXPORTED_PRIMITIVES,
    custom_call,
    expansion,
    hidden_jaxprs,
    remat_params,
)

_EXPORTED = {
    attribute.removesuffix("_p"): getattr(module, attribute).name
    for module in (lax, lax.linalg, extended)
    for attribute in dir(module)
    if attribute.endswith("_p")
}


def _names(words: str, unexported: str = "") -> frozenset[str]:
    """A word that this JAX does not export stays as it is: an older one may have it privately."""
    found = (_EXPORTED.get(word, word) for word in words.split())
    return frozenset([*found, *UNEXPORTED_PRIMITIVES.get(unexported, "").split()])


ELEMENTWISE = _names("""
    abs acos acosh acospi add add_jaxvals and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma population_count
    pow real reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan
    tanh tanpi xor zeta
""")
"""Each entry of the result comes from the same entry of each operand."""

IDENTITIES = _names("device_put name optimization_barrier sharding_constraint stage", "identities")
"""Result i is operand i."""

REARRANGING = _names("broadcast_in_dim reshape rev slice split squeeze tile transpose unstack")
"""They move or repeat the entries of one operand, and compute nothing."""

RANDOM = _names("random_bits random_fold_in random_seed random_split threefry2x32", "random")
"""Elementwise, but for axes that they add or remove at the end."""

SAMPLING = _names("random_gamma", "sampling")
"""Each key makes all the samples along the axes that the keys lack."""

MATRIX_FUNCTIONS = _names(
    "cholesky eig eigh hessenberg householder_product lu ormqr qr schur svd symmetric_product "
    "tridiagonal",
    "matrix functions",
)
"""They work on the first operand's last two axes, and the axes before those are a batch."""

VECTOR_FUNCTIONS = _names("lu_pivots_to_permutation tridiagonal_solve")
"""Likewise, on the last axis."""

BLOCKWISE = _names("concatenate slice split tile")
"""They keep every axis in its place, and cut or join along some."""

(STACK,), (UNSTACK,) = _names("stack"), _names("unstack")  # jax 0.10 exports neither.

CUMULATIVE = _names("cumlogsumexp cummax cummin cumprod cumsum")

WINDOWED = _names("""
    reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add
    select_and_scatter select_and_scatter_add
""")

REDUCTIONS: dict[str, str | None] = {
    **dict.fromkeys(_names("reduce_sum psum psum_invariant"), "sum"),
    **dict.fromkeys(_names("reduce_max reduce_or pmax"), "max"),
    **dict.fromkeys(_names("reduce_min reduce_and pmin"), "min"),
    **dict.fromkeys(_names("reduce_prod reduce_xor argmax argmin"), None),
}
"""Over the parameter `axes`, and how results on parts of an axis combine, if dpjax can do it.

Under `vmap`, a collective over the mapped axis becomes such a reduction.
"""

SCATTERS: dict[str, str | None] = {
    **dict.fromkeys(_names("scatter_add scatter_sub"), "sum"),
    **dict.fromkeys(_names("scatter scatter_mul"), None),
    lax.scatter_max_p.name: "max",
    lax.scatter_min_p.name: "min",
}
"""And how scatters of parts of the updates combine."""

WRAPPING = _names("""
    abs add cumprod cumsum dot_general integer_pow mul neg reduce_prod reduce_sum scatter_add
    scatter_sub square sub
""")
"""On integers, their result may not fit its dtype."""

FUSED_ATTENTION = _names("", "fused attention")
"""cuDNN's."""

CALLBACKS, PALLAS, PARTITIONED = (_names("", x) for x in ("callbacks", "pallas", "partitioned"))
OPAQUE = CALLBACKS | PALLAS | FUSED_ATTENTION
"""They run code that no trace shows, and that XLA cannot split either."""

PRODUCTS = _names("conv_general_dilated dot_general", "products")
(SCALED_DOT,), (SCALED_MATMUL,) = _names("", "scaled dot"), _names("", "scaled matmul")

RECASTS = _names("bitcast_convert_type polynomial", "recasts")
"""Like elementwise operations, but they may add or remove axes at the end."""

JOINING = _names("concatenate pad stack")
"""They put the entries of several operands side by side."""

ADDING = JOINING | _names("add add_jaxvals complex sub")
"""Linear in all operands together."""

MULTIPLYING = _names("conv_general_dilated dot_general mul")
"""Linear in each of two operands."""

LINEAR_IN_FIRST = REARRANGING | _names("""
    conj copy cumsum dynamic_slice fft gather imag neg real reduce_window_sum select_and_scatter_add
    stop_gradient
""")

FUSIBLE = ELEMENTWISE | IDENTITIES | REARRANGING | JOINING
"""XLA computes them inside whatever reads their result, at next to no cost."""

KERNELS = _names("cond conv_general_dilated dot_general scan scatter_add while", "kernels")
"""Long-running, and XLA stores their operands before it runs them."""

FILLING = _names("broadcast_in_dim empty2 tile", "filling")
"""They can make an axis of equal entries from nothing."""

DRAWING = _names("random_bits random_split")
"""They make an axis of random entries from one key."""

ALL_GATHERS = _names("all_gather", "all-gathers")
PERMUTATIONS = _names("all_to_all ppermute")
"""Collectives that move data between devices, and leave each with a different part."""

PLAIN_CALLS = _names("call jit", "plain calls")
"""Calls that can be replaced by the jaxpr inside them."""

_CALLS = PLAIN_CALLS | _names("", "other calls")
_PLACING = _names("sharding_constraint", "placing")
_OTHERS = _names("", "others")
"""They have no rule, and are listed only as JAX's own."""
_KNOWN = {*_EXPORTED.values(), *" ".join(UNEXPORTED_PRIMITIVES.values()).split()}

EQUINOX_CHECK, EQUINOX_ANY = "branched_error_if_impl", "unvmap_any"
"""The `jit` around `equinox.error_if`, and the operation in it that looks at all conditions."""


def callee(eqn: core.JaxprEqn) -> Any:
    """The jaxpr that computes the equation's results from its operands, if there is one."""
    if custom := custom_call(eqn):
        return custom[1] if len(custom[1].in_avals) == len(eqn.invars) else None
    if (expanded := expansion(eqn)) is not None:
        return expanded
    # Its own code is the surest guide, unless that holds a kernel.
    is_call = eqn.primitive.name in _CALLS or (
        eqn.primitive.name in PARTITIONED and not has_opaque_kernel(eqn)
    )
    params = remat_params(eqn) or (eqn.params if is_call else {})
    keys = "jaxpr", "call_jaxpr", "call", "fwd_jaxpr"
    return next((params[key] for key in keys if key in params), None)


def with_nested(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    yield eqn
    for jaxpr in inner_jaxprs(eqn):
        for inner in getattr(jaxpr, "jaxpr", jaxpr).eqns:
            yield from with_nested(inner)


def has_opaque_kernel(eqn: core.JaxprEqn) -> bool:
    """Whether it is one, or has one inside."""
    return any(own.primitive.name in OPAQUE for own in with_nested(eqn))


def foreign_primitive(eqn: core.JaxprEqn) -> str | None:
    """The name of one, in it or inside it, that another library has defined and lowers itself."""
    if eqn.primitive.name in OPAQUE | PARTITIONED:  # A kernel has a language of its own.
        return None
    if eqn.primitive.name not in _KNOWN:
        return eqn.primitive.name
    inside = (own for jaxpr in inner_jaxprs(eqn) for own in getattr(jaxpr, "jaxpr", jaxpr).eqns)
    return next(filter(None, map(foreign_primitive, inside)), None)


def is_plain_call(eqn: core.JaxprEqn) -> bool:
    """Whether running the jaxpr inside it in its place changes neither values nor gradients."""
    return eqn.primitive.name in PLAIN_CALLS or remat_params(eqn) is not None


def inner_jaxprs(eqn: core.JaxprEqn) -> list[Any]:
    return [*core.jaxprs_in_params(eqn.params), *hidden_jaxprs(eqn)]


def is_collective(eqn: core.JaxprEqn) -> bool:
    """Whether it names the data axis, as every collective and `axis_index` do."""
    axes = eqn.params.get("axes", eqn.params.get("axis_name"))
    return AXIS in axes if isinstance(axes, tuple) else isinstance(axes, str) and axes == AXIS


def places_arrays(eqn: core.JaxprEqn) -> bool:
    """Whether it shards something over a mesh, which cannot be done inside `shard_map`."""
    shardings = *eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ())
    is_placed = any(isinstance(x, jax.NamedSharding) and any(x.spec) for x in shardings)
    return is_placed or eqn.primitive.name in _PLACING


def is_ref(atom: Any) -> bool:
    """Whether a variable is a mutable `jax.Ref`."""
    return hasattr(atom.aval, "inner_aval")
