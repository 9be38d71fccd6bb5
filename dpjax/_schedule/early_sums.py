"""Taking the last bucket's norm from its shards, before they are all-gathered.

With clipping by the global norm, or with `skip_nonfinite`, no update can start until a sum over
every gradient is known. The last gradient is usually a large embedding, and nothing would be left
to compute beside its all-gather. But each GPU holds a shard of that gradient before the all-gather,
and a sum over shards takes one small all-reduce. The other parameters are then updated meanwhile.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from dpjax._collectives.all_reduce import all_reduce
from dpjax._core.topology import AXIS
from dpjax._jaxpr.atoms import shape_of, size_of, variables
from dpjax._jaxpr.interpret import bind, evaluate, read
from dpjax._jaxpr.primitives import Trait, axis_labels, has
from dpjax._partition.reshard import neutral
from dpjax._runtime.compat import has_side_effects


def with_early_sums(jaxpr: Any) -> Any:
    """The step's jaxpr, which has no arguments, with those sums before the last all-gather."""
    eqns = jaxpr.jaxpr.eqns
    places = [i for i, eqn in enumerate(eqns) if _gathers_a_bucket(eqn)]
    if not places:
        return jaxpr
    before, (gather, *after) = eqns[: places[-1]], eqns[places[-1] :]
    on_shards, sums, late = _classify(gather, after)
    if not sums or any(map(has_side_effects, after)):
        return jaxpr

    def step() -> list[Any]:
        values = dict(zip(jaxpr.jaxpr.constvars, jaxpr.consts, strict=True))
        evaluate(before, values, bind)
        (shard,), totals = read(values, gather.invars), list[jax.Array]()

        def on_shard(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
            if id(eqn) in sums:
                totals.extend(bind(eqn, args, lambda x: [_total(eqn, x, gather)]))
                return totals[-1:]
            if id(eqn) not in on_shards:
                return bind(eqn, args)
            if not has(eqn, Trait.ELEMENTWISE):
                return args
            return bind(eqn, [_like_shard(x, shard.shape) for x in args])

        values[gather.outvars[0]] = shard
        evaluate([x for x in after if id(x) in on_shards or id(x) not in late], values, on_shard)
        # What was computed of the gradient's shard is now computed again, on the whole.
        (values[gather.outvars[0]],) = bind(gather, lax.optimization_barrier(([shard], totals))[0])
        evaluate([eqn for eqn in after if id(eqn) in late], values, bind)
        return read(values, jaxpr.jaxpr.outvars)

    return jax.make_jaxpr(step)()


def _like_shard(x: Any, shape: tuple[int, ...]) -> Any:
    """An operand that is a shard, a scalar, or an array with the same value in every entry."""
    return x if jnp.shape(x) in ((), shape) else jnp.full(shape, x.ravel()[0])


def _gathers_a_bucket(eqn: core.JaxprEqn) -> bool:
    """Whether the equation ends a bucket's all-reduce among all devices."""
    if not (has(eqn, Trait.ALL_GATHER) and "dpjax_bucket" in str(eqn.source_info.name_stack)):
        return False
    return len(shape_of(eqn.outvars[0])) == 1 and eqn.params["axis_size"] == lax.axis_size(AXIS)


def _classify(gather: core.JaxprEqn, after: list[core.JaxprEqn]) -> tuple[set[int], ...]:
    """The ids of the equations that can run on shards, of the sums, and of what needs the whole."""
    on_shards, sums, late = set(), set(), set()
    # Each entry of a view comes from the same entry of the flat, gathered array.
    views, waiting = set(gather.outvars), set(gather.outvars)
    uniform = set()  # Arrays with one value in all entries, such as the imaginary part of a real.
    for eqn in after:
        operands = variables(eqn.invars)
        arrays = [v for v in operands if (shape_of(v) and v not in uniform) or v in waiting]
        is_plain = not any(shape_of(v) for v in eqn.invars if isinstance(v, core.Literal))
        if waiting.isdisjoint(operands):
            fills = has(eqn, Trait.ELEMENTWISE) or eqn.primitive is lax.broadcast_in_dim_p
            if fills and is_plain and not arrays:
                uniform.update(eqn.outvars)
            continue
        reads_views = is_plain and views.issuperset(arrays)
        if reads_views and _is_total(eqn):
            sums.add(id(eqn))
            continue
        if reads_views and _keeps_entries(eqn):
            on_shards.add(id(eqn))
            views.update(eqn.outvars)
        late.add(id(eqn))
        waiting.update(eqn.outvars)
    return on_shards, sums, late


def _is_total(eqn: core.JaxprEqn) -> bool:
    labels = has(eqn, Trait.REDUCES) and "axis_index_groups" not in eqn.params and axis_labels(eqn)
    return bool(labels and labels.op) and not shape_of(eqn.outvars[0])


def _keeps_entries(eqn: core.JaxprEqn) -> bool:
    """Whether each entry stays at its place in the flat array. The padding may be cut off."""
    if not all(
        map(shape_of, eqn.outvars)
    ):  # A scalar would be taken for one that all devices have.
        return False
    if eqn.primitive is lax.slice_p:
        return eqn.params["start_indices"] == (0,) and eqn.params["strides"] in (None, (1,))
    if eqn.primitive is lax.reshape_p:
        return eqn.params["dimensions"] is None
    shapes = {shape_of(v) for v in eqn.invars} - {()}
    return has(eqn, Trait.ELEMENTWISE) and shapes == {shape_of(eqn.outvars[0])}


def _total(eqn: core.JaxprEqn, shard: jax.Array, gather: core.JaxprEqn) -> jax.Array:
    """The reduction `eqn` of the whole array, from this device's flat shard of it."""
    op: Any = axis_labels(eqn).op  # type: ignore[union-attr]
    (order,) = gather.params["axis_index_groups"] or [range(gather.params["axis_size"])]
    real = np.clip(size_of(eqn.invars[0]) - len(shard) * np.argsort(order), 0, len(shard))
    is_real = jnp.arange(len(shard)) < jnp.asarray(real)[lax.axis_index(AXIS)]
    term = getattr(jnp, op)(jnp.where(is_real, shard, neutral(op, shard.dtype)))
    with jax.named_scope("dpjax_bucket_norm"):
        return all_reduce(term, AXIS, op).astype(shard.dtype)
