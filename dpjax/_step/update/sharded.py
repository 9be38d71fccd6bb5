"""Running any optimizer on one shard of each array, as in ZeRO.

Calling the optimizer on shards would break its masks, norms and factored statistics. So it is
traced on whole arrays, and the trace is interpreted on shards. Elementwise operations stay on them.
A full reduction gives a *partial* scalar, which is all-reduced once it is needed, and a reduction
along some axes gives a small, whole array. Anything else all-gathers its operands first, which
keeps every optimizer exact.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._collectives.all_reduce import all_reduce
from dpjax._collectives.groups import Groups
from dpjax._collectives.shards import (
    Shard,
    all_gather_shards,
    is_shard,
    outline,
    own_shard,
    padded_with,
)
from dpjax._core.dtypes import is_inexact
from dpjax._core.placement import Sharded, ShardingRule
from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree, by_path
from dpjax._embeddings.lazy_update import ApplyGradients
from dpjax._jaxpr import primitives
from dpjax._jaxpr.interpret import bind, interpret, shape_of
from dpjax._rows.parts import neutral
from dpjax._step.plan import StepPlan

OBJECTIVE = "dpjax_objective"
"""The name of the `jit` around a loss that the optimizer evaluates."""


@dataclasses.dataclass(eq=False)
class _Partial:
    """This device's term of a scalar. All that are waiting share one all-reduce."""

    term: jax.Array
    op: Any
    total: jax.Array | None = None


def on_shards(apply: ApplyGradients, plan: StepPlan) -> ApplyGradients:
    """`apply`, for trees whose leaves may be `Shard`s. Each result is laid out as it was."""

    def run(grads: PyTree, params: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
        args, rule = (grads, params, opt_state), plan.sharding
        assert rule
        # A lazy update shows the optimizer some rows of a table as if they were all.
        lengths = {x.shape[0] for p, x in by_path(params, is_shard).items() if p in plan.tables}
        scope = _Scope(plan, dataclasses.replace(rule, table_lengths=rule.table_lengths | lengths))
        results = scope.run(jax.make_jaxpr(apply)(*outline(args)), jax.tree.leaves(args, is_shard))
        old, structure = jax.tree.flatten((params, opt_state), is_shard)
        count = len(plan.params)
        state = list(map(scope.like, results[count:], old[count:]))
        # All at once, so that their all-gathers share buckets.
        scope.whole([new for new, x in zip(results, old[:count], strict=False) if not is_shard(x)])
        return structure.unflatten([*map(scope.like, results, old[:count]), *state])

    return run


class _Scope:
    """Evaluates jaxprs whose values are arrays, `Shard`s or `_Partial`s."""

    def __init__(self, plan: StepPlan, sharding: ShardingRule) -> None:
        self.plan, self.sharding, self.groups = plan, sharding, Groups(plan.topology.shards)
        self.waiting: list[_Partial] = []
        self.gathered: dict[int, tuple[Shard, jax.Array]] = {}

    def run(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        return interpret(jaxpr, args, self.rule)

    def rule(self, eqn: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        primitive = eqn.primitive
        if not any(isinstance(x, Shard | _Partial) for x in args):
            return bind(eqn, args)
        # The loss has values that differ by device, so it must see whole parameters.
        if not eqn.outvars or eqn.params.get("name") == OBJECTIVE:
            return bind(eqn, self.whole(args))
        if (inner := primitives.callee(eqn)) is not None:
            return self.run(inner, args)
        if primitive is lax.cond_p:
            return self.cond(eqn, args)
        shape, op = shape_of(eqn.outvars[0]), primitives.REDUCTIONS.get(primitive.name)
        if op and is_shard(args[0]) and not primitives.is_collective(eqn):
            dtype = args[0].data.dtype
            bitwise = dtype != jnp.bool_ and primitive in (lax.reduce_or_p, lax.reduce_and_p)
            if shape == () and not bitwise:
                own = padded_with(args[0], neutral(op, dtype), self.groups)
                return [self.partial(getattr(jnp, op)(own), op)]
            if args[0].dim is not None and not bitwise:
                return [self.along_axes(eqn, args[0], op)]
        if primitive is lax.add_p and shape == () and any(map(_is_term, args)):
            return [self.partial(self.term(args[0]) + self.term(args[1]), "sum")]
        is_cast = primitive is lax.convert_element_type_p
        if is_cast and _is_term(args[0]) and is_inexact(eqn.outvars[0].aval):
            return [self.partial(bind(eqn, [args[0].term])[0], "sum")]
        like = next((x for x in args if is_shard(x) and x.shape == shape), None)
        if like and primitive.name in primitives.ELEMENTWISE:
            return [Shard(bind(eqn, [self.operand(x, like) for x in args])[0], shape, like.dim)]
        return bind(eqn, self.whole(args))

    def along_axes(self, eqn: core.JaxprEqn, x: Any, op: str) -> Any:
        """As in Adafactor's factors."""
        axes, (own,) = eqn.params["axes"], bind(eqn, [x.data])
        if x.dim in axes:
            return self.totals([own], op)[0]
        return Shard(own, shape_of(eqn.outvars[0]), x.dim - sum(axis < x.dim for axis in axes))

    def totals(self, terms: list[jax.Array], op: Any) -> list[jax.Array]:
        """Over all devices, so that every group gets the same bits. Only one adds to a sum."""
        if op == "sum" and len(self.groups.grid) > 1:
            is_first = lax.axis_index(AXIS) < self.groups.size
            terms = [jnp.where(is_first, x, jnp.zeros_like(x)) for x in terms]
        return all_reduce(terms, AXIS, op)

    def cond(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        index, *operands = (x if is_shard(x) else self.whole([x])[0] for x in args)
        shapes: list[Any] = [v.aval for v in eqn.outvars]

        def branch(jaxpr: Any) -> Callable[[], list[Any]]:
            def run() -> list[Any]:
                inner = _Scope(self.plan, self.sharding)  # Its values must not leak out of it.
                return [
                    inner.shard(x, like.shape, placement.dim)
                    if isinstance(placement := self.sharding(like), Sharded)
                    else inner.whole([x])[0]
                    for x, like in zip(inner.run(jaxpr, operands), shapes, strict=True)
                ]

            return run

        return lax.switch(index, [branch(jaxpr) for jaxpr in eqn.params["branches"]])

    def partial(self, term: Any, op: str) -> _Partial:
        self.waiting.append(_Partial(term, op))
        return self.waiting[-1]

    def term(self, x: Any) -> jax.Array:
        """What this device adds, for the sum over all to be `x`."""
        if _is_term(x):
            return x.term
        (x,) = self.whole([x])
        return jnp.where(self.groups.place() == 0, x, jnp.zeros_like(x))

    def operand(self, x: Any, like: Shard) -> Any:
        if is_shard(x) or jnp.shape(x := self.whole([x])[0]):
            return self.shard(x, like.shape, like.dim).data
        return x

    def shard(self, x: Any, shape: tuple[int, ...], dim: int | None) -> Shard:
        if is_shard(x) and (x.shape, x.dim) == (shape, dim):
            return x
        return own_shard(jnp.broadcast_to(self.whole([x])[0], shape), dim, self.groups)

    def like(self, x: Any, old: Any) -> Any:
        if not is_shard(old):
            return self.whole([x])[0]
        data = padded_with(self.shard(x, old.shape, old.dim), 0, self.groups)
        return dataclasses.replace(old, data=data)

    def whole(self, values: Sequence[Any]) -> list[Any]:
        new = {id(x): x for x in values if is_shard(x) and id(x) not in self.gathered}
        for key, x in all_gather_shards(new, self.groups, self.plan.limits).items():
            self.gathered[key] = new[key], x  # The shard is kept so that its id stays its own.
        for op in sorted({x.op for x in values if isinstance(x, _Partial) and x.total is None}):
            due = [x for x in self.waiting if x.op == op]
            self.waiting = [x for x in self.waiting if x.op != op]
            totals = self.totals([x.term for x in due], op)
            for partial, total in zip(due, totals, strict=True):
                partial.total = total
        return [self.gathered[id(x)][1] if is_shard(x) else getattr(x, "total", x) for x in values]


def _is_term(x: Any) -> bool:
    return isinstance(x, _Partial) and x.op == "sum" and x.total is None
