"""The one table of rules: all that dpjax knows about each primitive.

To teach dpjax a primitive, add its name to one entry of `_TABLE`. The entry's axis labels tell
every partitioner how to run it on shards, and its traits serve the other analyses. A primitive
without labels runs on whole arrays.

A word in the table stands for JAX's public object where there is one, as `scatter_add` stands for
`lax.scatter_add_p`, and is otherwise the primitive's own name. A test checks that each exists.
"""

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import primitives as extended

from dpjax._core.topology import AXIS
from dpjax._jaxpr import axes
from dpjax._jaxpr.atoms import dtype_of, is_kind, open_jaxpr
from dpjax._jaxpr.axes import Axes, AxisLabels
from dpjax._runtime.compat import custom_call, expansion, hidden_jaxprs, remat_params


class Trait(enum.IntFlag):
    NONE = 0
    ELEMENTWISE = enum.auto()
    """Each entry of the result comes from the same entry of each operand."""
    IDENTITY = enum.auto()
    """Result i is operand i."""
    REARRANGES = enum.auto()
    """It moves or repeats the entries of one operand, and computes nothing."""
    JOINS = enum.auto()
    """It puts the entries of several operands side by side."""
    FILLS = enum.auto()
    """It can make an axis of equal entries from nothing."""
    REDUCES = enum.auto()
    """It reduces over the parameter `axes`. Under `vmap`, so does a collective."""
    SCATTERS = enum.auto()
    PRODUCT = enum.auto()
    """It is a matrix product or a convolution."""
    FACTORISES = enum.auto()
    """It factorises the matrices in the last two axes of its first operand."""
    SLOW = enum.auto()
    """It runs for long, and XLA stores its operands before it starts."""
    WRAPS = enum.auto()
    """On integers, its result may not fit its dtype."""

    LINEAR = enum.auto()
    """It is linear in its first operand."""
    ADDS = enum.auto()
    """It is linear in all its operands together."""
    BILINEAR = enum.auto()
    """It is linear in each of two operands."""
    SELECTS = enum.auto()
    """Its first operand chooses among the others."""
    COMPARES = enum.auto()
    """Its result may turn on the last bit of an operand."""

    RANDOM = enum.auto()
    """It is elementwise on keys or bits, but for axes that it adds or removes at the end."""
    DRAWS = enum.auto()
    """It makes random entries from a key."""
    BY_INDEX = enum.auto()
    """With JAX's default generator, each entry that it draws depends only on the entry's index."""
    USES_KEYS = enum.auto()

    KERNEL = enum.auto()
    """It runs only on the shapes that it was traced for."""
    OPAQUE = enum.auto()
    """It runs code that no trace shows, and that XLA cannot split either."""
    CALLBACK = enum.auto()
    ATTENTION = enum.auto()
    """It is cuDNN's fused attention."""
    ATTENTION_GRADIENT = enum.auto()
    QUANTISED = enum.auto()
    """JAX's backward rule for it quantises blocks of the cotangent."""

    PLAIN_CALL = enum.auto()
    """It can be replaced by the jaxpr inside it."""
    CALL = enum.auto()
    """The jaxpr inside it computes its results."""
    PLACES = enum.auto()
    """It shards arrays over a mesh."""
    ALL_GATHER = enum.auto()
    PERMUTES = enum.auto()
    """It is a collective that leaves each device with other devices' data."""

    FOREIGN = enum.auto()
    """Another library defines it."""
    UNVMAP = enum.auto()
    """It reduces over the axes of all `vmap`s around it."""

    FUSIBLE = ELEMENTWISE | IDENTITY | REARRANGES | JOINS
    """XLA computes it inside whatever reads its result, at next to no cost."""


class Rule(NamedTuple):
    axes: Axes | None = None
    traits: Trait = Trait.NONE
    op: str | None = None
    """How partial results combine, if it can reduce a labelled axis: "sum", "max" or "min"."""


T = Trait
_MOVES = T.REARRANGES | T.LINEAR
_DRAWS = T.DRAWS | T.USES_KEYS
_REDUCED = axes.dropping("axes")

_TABLE = {
    # Elementwise operations.
    """
    acos acosh acospi and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
    cbrt ceil clamp clz convert_element_type cos cosh cospi digamma div erf erf_inv erfc exp exp2
    exp2m1 expm1 floor fma fmuladd igamma igamma_grad_a igammac is_finite lgamma log log1p log2
    log2p1 logistic max min mulhi nextafter not one_minus_square or polygamma population_count pow
    reduce_precision regularized_incomplete_beta rem round rsqrt shift_left shift_right_arithmetic
    shift_right_logical sin sinh sinpi sqrt tan tanh tanpi xor zeta
    """: Rule(axes.aligned, T.ELEMENTWISE),
    "eq eq_to ge gt le le_to lt lt_to ne sign": Rule(axes.aligned, T.ELEMENTWISE | T.COMPARES),
    "abs integer_pow square": Rule(axes.aligned, T.ELEMENTWISE | T.WRAPS),
    "add sub": Rule(axes.aligned, T.ELEMENTWISE | T.ADDS | T.WRAPS),
    "add_jaxvals complex": Rule(axes.aligned, T.ELEMENTWISE | T.ADDS),
    "mul": Rule(axes.aligned, T.ELEMENTWISE | T.BILINEAR | T.WRAPS),
    "neg": Rule(axes.aligned, T.ELEMENTWISE | T.LINEAR | T.WRAPS),
    "conj copy imag real stop_gradient": Rule(axes.aligned, T.ELEMENTWISE | T.LINEAR),
    "select_n": Rule(axes.aligned, T.ELEMENTWISE | T.SELECTS),
    # These may also add or remove axes at the end.
    "bitcast_convert_type from_edtype polynomial to_edtype": Rule(axes.aligned),
    """
    device_put layout_constraint name optimization_barrier pvary reshard stage
    with_memory_space_constraint xla_metadata_value
    """: Rule(None, T.IDENTITY),
    "sharding_constraint": Rule(None, T.IDENTITY | T.PLACES),
    # Moving entries. A reshape has no labels, since it merges and splits axes.
    "reshape": Rule(None, _MOVES),
    "broadcast_in_dim": Rule(axes.broadcast, _MOVES | T.FILLS),
    "empty empty2": Rule(None, T.FILLS),
    "rev": Rule(axes.along("dimensions"), _MOVES),
    # Along the batch axis, the next two and `concatenate` are right only for whole blocks of rows.
    "slice split": Rule(axes.aligned, _MOVES),
    "tile": Rule(axes.aligned, _MOVES | T.FILLS),
    "squeeze": Rule(axes.dropping("dimensions"), _MOVES),
    "transpose": Rule(axes.transpose, _MOVES),
    "unstack": Rule(axes.dropping("axis"), _MOVES),
    "concatenate": Rule(axes.aligned, T.JOINS | T.ADDS),
    "pad": Rule(axes.padding, T.JOINS | T.ADDS),
    "stack": Rule(axes.stack, T.JOINS | T.ADDS),
    # Indexing.
    "dynamic_slice": Rule(axes.dynamic_window, T.LINEAR),
    "dynamic_update_slice": Rule(axes.dynamic_window),
    "gather": Rule(axes.gather, T.LINEAR),
    "scatter scatter_mul": Rule(axes.scatter, T.SCATTERS),
    "scatter_add": Rule(axes.scatter, T.SCATTERS | T.WRAPS | T.SLOW, "sum"),
    "scatter_sub": Rule(axes.scatter, T.SCATTERS | T.WRAPS, "sum"),
    "scatter_max": Rule(axes.scatter, T.SCATTERS, "max"),
    "scatter_min": Rule(axes.scatter, T.SCATTERS, "min"),
    # Reductions.
    "reduce_sum": Rule(_REDUCED, T.REDUCES | T.LINEAR | T.WRAPS, "sum"),
    "psum psum_invariant": Rule(_REDUCED, T.REDUCES | T.LINEAR, "sum"),
    "pmax reduce_max reduce_or": Rule(_REDUCED, T.REDUCES, "max"),
    "pmin reduce_and reduce_min": Rule(_REDUCED, T.REDUCES, "min"),
    "reduce_prod": Rule(_REDUCED, T.REDUCES | T.WRAPS),
    "argmax argmin reduce_xor": Rule(_REDUCED, T.REDUCES),
    "reduce": Rule(axes.dropping("dimensions")),
    # Along one axis, or over windows.
    "cumsum": Rule(axes.along("axis"), T.LINEAR | T.WRAPS),
    "cumprod": Rule(axes.along("axis"), T.WRAPS),
    "cumlogsumexp cummax cummin top_k": Rule(axes.along("axis")),
    "approx_top_k": Rule(axes.along("reduction_dimension")),
    "sort": Rule(axes.along("dimension")),
    "fft": Rule(axes.fourier, T.LINEAR),
    "reduce_window_sum select_and_scatter_add": Rule(axes.sliding_window, T.LINEAR),
    """
    reduce_window reduce_window_max reduce_window_min select_and_gather_add select_and_scatter
    """: Rule(axes.sliding_window),
    # Products and linear algebra.
    "dot_general": Rule(axes.product, T.PRODUCT | T.BILINEAR | T.SLOW | T.WRAPS, "sum"),
    "conv_general_dilated": Rule(axes.convolution, T.PRODUCT | T.BILINEAR | T.SLOW, "sum"),
    "ragged_dot_general": Rule(None, T.PRODUCT | T.SLOW),
    "scaled_dot": Rule(axes.product, T.PRODUCT),
    "scaled_matmul_wrapper": Rule(axes.scaled_matmul, T.PRODUCT | T.QUANTISED),
    """
    cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
    symmetric_product tridiagonal
    """: Rule(axes.trailing(2), T.FACTORISES),
    "lu_pivots_to_permutation tridiagonal_solve": Rule(axes.trailing(1)),
    "triangular_solve": Rule(axes.triangular_solve),
    # Random numbers.
    "random_bits random_split": Rule(axes.aligned, T.RANDOM | _DRAWS | T.BY_INDEX),
    "random_fold_in": Rule(axes.aligned, T.RANDOM | T.USES_KEYS),
    "random_gamma random_poisson": Rule(axes.trailing(0), _DRAWS),
    """
    philox2x32 philox4x32 random_clone random_gamma_grad random_seed random_unwrap random_wrap
    threefry2x32 threefry4x32
    """: Rule(axes.aligned, T.RANDOM),
    # Kernels and callbacks.
    """
    dot_product_attention_fp8_fwd_wrapper dot_product_attention_fwd_wrapper
    """: Rule(axes.attention, T.KERNEL | T.OPAQUE | T.ATTENTION),
    "dot_product_attention_bwd_wrapper": Rule(None, T.SLOW | T.ATTENTION_GRADIENT),
    "io_callback pure_callback": Rule(axes.callback, T.KERNEL | T.OPAQUE | T.CALLBACK),
    "ffi_call": Rule(axes.callback, T.KERNEL | T.OPAQUE | T.CALLBACK | T.SLOW),
    "pallas_call": Rule(axes.pallas, T.KERNEL | T.OPAQUE | T.SLOW),
    "custom_partitioning": Rule(axes.partitioned, T.KERNEL | T.CALL),
    # Calls, control flow and collectives. `control_flow.py` handles what they hold.
    "call closed_call jit": Rule(None, T.PLAIN_CALL | T.CALL),
    "composite compute_on custom_vmap_call remat_opt xla_metadata_call": Rule(None, T.CALL),
    "cond scan while": Rule(None, T.SLOW),
    "shard_map": Rule(None, T.PLACES),
    "all_gather all_gather_invariant all_gather_reduced": Rule(None, T.ALL_GATHER),
    "all_to_all ppermute": Rule(None, T.PERMUTES),
    "call_hi_primitive": Rule(axes.high_level),
    # These are listed only to say that they are JAX's own.
    """
    check debug_callback debug_print dot_product_attention_fp8_bwd_wrapper linear_call
    platform_index raw_bits reduce_scatter zeros_like
    """: Rule(),
    # Equinox's, on which Diffrax, Optimistix and Lineax are built.
    "nonbatchable nondifferentiable_backward": Rule(None, T.FOREIGN | T.IDENTITY),
    "select_if_vmap": Rule(axes.aligned, T.FOREIGN | T.ELEMENTWISE | T.SELECTS),
    "unvmap_any unvmap_max": Rule(axes.dropping(None), T.FOREIGN | T.UNVMAP, "max"),
    "unvmap_all": Rule(axes.dropping(None), T.FOREIGN | T.UNVMAP, "min"),
    "vprim": Rule(axes.vmapped_primitive, T.FOREIGN | T.KERNEL),
    "maybe_set linear_solve": Rule(None, T.FOREIGN),
}

EXPORTED = {
    attribute.removesuffix("_p"): getattr(module, attribute).name
    for module in (lax, lax.linalg, extended)
    for attribute in dir(module)
    if attribute.endswith("_p")
}
"""The names of the primitives that have a public object, by that object's name."""
RULES = dict.fromkeys(EXPORTED.values(), Rule()) | {
    word if rule.traits & Trait.FOREIGN else EXPORTED.get(word, word): rule
    for words, rule in _TABLE.items()
    for word in words.split()
}
_UNKNOWN = Rule(None, Trait.FOREIGN)

EQUINOX_CHECK = "branched_error_if_impl"
"""The name of the `jit` around `equinox.error_if`."""


def rule_of(eqn: core.JaxprEqn) -> Rule:
    return RULES.get(eqn.primitive.name, _UNKNOWN)


def has(eqn: core.JaxprEqn, traits: Trait) -> bool:
    """Whether the equation's primitive has any of `traits`."""
    return bool(int(rule_of(eqn).traits) & int(traits))  # As flags, this takes five times as long.


def holds(eqn: core.JaxprEqn, traits: Trait) -> bool:
    """Whether the equation, or any equation inside it, has any of `traits`."""
    return any(has(own, traits) for own in with_nested(eqn))


def axis_labels(eqn: core.JaxprEqn) -> AxisLabels | None:
    """The equation's labels, or None if it must run on whole arrays."""
    rule = rule_of(eqn)
    if not rule.axes or mixes_keys(eqn):
        return None
    labels = rule.axes(eqn)
    is_logical = eqn.primitive in (lax.reduce_or_p, lax.reduce_and_p)
    if not labels or len(eqn.outvars) != 1 or (is_logical and not is_kind(eqn.invars[0], np.bool_)):
        return labels  # On integers, "or" and "and" are bitwise, and no maximum or minimum.
    return labels._replace(op=rule.op)


def mixes_keys(eqn: core.JaxprEqn) -> bool:
    """Whether the equation uses a generator that draws for an array of keys from the first."""
    return has(eqn, T.USES_KEYS) and dtype_of(eqn.invars[0]).name in ("key<rbg>", "key<urbg>")


def is_identity(eqn: core.JaxprEqn) -> bool:
    return has(eqn, T.IDENTITY) and len(eqn.invars) == len(eqn.outvars)


def callee(eqn: core.JaxprEqn) -> Any:
    """The jaxpr that computes the equation's results from its operands, if there is one."""
    if custom := custom_call(eqn):
        return custom[1] if len(custom[1].in_avals) == len(eqn.invars) else None
    if (expanded := expansion(eqn)) is not None:
        return expanded
    # A custom partitioning's own code is the surest guide, unless that holds an opaque kernel.
    is_call = has(eqn, T.CALL) and not (has(eqn, T.KERNEL) and holds(eqn, T.OPAQUE))
    params = remat_params(eqn) or (eqn.params if is_call else {})
    keys = "jaxpr", "call_jaxpr", "call", "fwd_jaxpr"
    return next((params[key] for key in keys if key in params), None)


def is_plain_call(eqn: core.JaxprEqn) -> bool:
    """Whether running the jaxpr inside it in its place changes neither values nor gradients."""
    return has(eqn, T.PLAIN_CALL) or remat_params(eqn) is not None


def inner_jaxprs(eqn: core.JaxprEqn) -> list[Any]:
    return [*core.jaxprs_in_params(eqn.params), *hidden_jaxprs(eqn)]


def with_nested(eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
    """The equation, and then every equation inside it."""
    yield eqn
    for jaxpr in inner_jaxprs(eqn):
        yield from equations(jaxpr)


def equations(jaxpr: Any) -> Iterator[core.JaxprEqn]:
    """Every equation of the jaxpr, nested ones too."""
    for eqn in open_jaxpr(jaxpr).eqns:
        yield from with_nested(eqn)


def foreign_primitives(eqn: core.JaxprEqn) -> Iterator[str]:
    """The names of other libraries' primitives in the equation and inside it."""
    if has(eqn, T.FOREIGN):
        yield eqn.primitive.name
    elif not has(eqn, T.KERNEL):  # A kernel has a language of its own.
        for jaxpr in inner_jaxprs(eqn):
            for own in open_jaxpr(jaxpr).eqns:
                yield from foreign_primitives(own)


def is_collective(eqn: core.JaxprEqn) -> bool:
    """Whether the equation names the data axis, as every collective and `axis_index` do."""
    names = eqn.params.get("axes", eqn.params.get("axis_name"))
    return AXIS in names if isinstance(names, tuple) else isinstance(names, str) and names == AXIS


def communicates(eqn: core.JaxprEqn) -> bool:
    """Whether the equation is a collective, or has one inside."""
    return any(map(is_collective, with_nested(eqn)))


def places_arrays(eqn: core.JaxprEqn) -> bool:
    """Whether the equation shards an array over a mesh, which cannot be done in `shard_map`."""
    shardings = *eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ())
    is_placed = any(isinstance(x, jax.NamedSharding) and any(x.spec) for x in shardings)
    return is_placed or has(eqn, T.PLACES)
