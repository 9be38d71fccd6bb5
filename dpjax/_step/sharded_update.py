"""Running any optimizer on one shard of each array, as in ZeRO-1.

Calling the optimizer on shards would break its masks, norms and factored statistics. So it is
traced on whole arrays, and the trace is interpreted on shards. Elementwise operations stay on them.
A full reduction gives a *partial* scalar, which is all-reduced once it is needed. Anything else
all-gathers its operands first, which keeps every optimizer exact.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._collectives.all_reduce import all_reduce
from dpjax._collectives.shards import Shard, all_gather_shards, is_shard, own_shard, padded_with
from dpjax._core.dtypes import is_inexact
from dpjax._core.placement import Sharded, should_shard
from dpjax._core.trees import PyTree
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
    """`apply`, for gradients that may be `Shard`s and this device's shards of the state."""

    def run(grads: PyTree, params: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
        stored, structure = jax.tree.flatten(opt_state)
        state = [
            Shard(x, leaf.shape) if isinstance(leaf.placement, Sharded) else x
            for x, leaf in zip(stored, jax.tree.leaves(plan.opt_state), strict=True)
        ]
        args = grads, params, jax.tree.structure(plan.opt_state).unflatten(state)
        jaxpr = jax.make_jaxpr(apply)(*jax.tree.map(_outline, args, is_leaf=is_shard))
        count, scope = len(plan.params), _Scope(plan)
        results = scope.run(jaxpr, jax.tree.leaves(args, is_shard))
        state = [scope.stored(new, old) for new, old in zip(results[count:], state, strict=True)]
        new_params = jax.tree.structure(params).unflatten(scope.whole(results[:count]))
        return new_params, structure.unflatten(state)

    return run


def _outline(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, (x.data if is_shard(x) else x).dtype)


class _Scope:
    """Evaluates jaxprs whose values are arrays, `Shard`s or `_Partial`s."""

    def __init__(self, plan: StepPlan) -> None:
        self.plan, self.topology = plan, plan.topology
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
        if op and is_shard(args[0]) and shape == () and not primitives.is_collective(eqn):
            dtype = args[0].data.dtype
            bitwise = dtype != jnp.bool_ and primitive in (lax.reduce_or_p, lax.reduce_and_p)
            if not bitwise:
                own = padded_with(args[0], neutral(op, dtype), self.topology)
                return [self.partial(getattr(jnp, op)(own), op)]
        if primitive is lax.add_p and shape == () and any(map(_is_term, args)):
            return [self.partial(self.term(args[0]) + self.term(args[1]), "sum")]
        is_cast = primitive is lax.convert_element_type_p
        if is_cast and _is_term(args[0]) and is_inexact(eqn.outvars[0].aval):
            return [self.partial(bind(eqn, [args[0].term])[0], "sum")]
        on_shard = any(is_shard(x) and x.shape == shape for x in args)
        if on_shard and primitive.name in primitives.ELEMENTWISE:
            return [Shard(bind(eqn, [self.operand(x, shape) for x in args])[0], shape)]
        return bind(eqn, self.whole(args))

    def cond(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        index, *operands = (x if is_shard(x) else self.whole([x])[0] for x in args)
        shapes: list[Any] = [v.aval for v in eqn.outvars]

        def branch(jaxpr: Any) -> Callable[[], list[Any]]:
            def run() -> list[Any]:
                inner = _Scope(self.plan)  # What a branch computes must not leak out of it.
                return [
                    inner.shard(x, like.shape)
                    if should_shard(like, self.topology.shards)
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
        return jnp.where(lax.axis_index(self.topology.shard_axis) == 0, x, jnp.zeros_like(x))

    def operand(self, x: Any, shape: tuple[int, ...]) -> Any:
        if is_shard(x) or jnp.shape(x := self.whole([x])[0]):
            return self.shard(x, shape).data
        return x

    def shard(self, x: Any, shape: tuple[int, ...]) -> Shard:
        if is_shard(x) and x.shape == shape:
            return x
        return own_shard(jnp.broadcast_to(self.whole([x])[0], shape), self.topology)

    def stored(self, x: Any, like: Any) -> jax.Array:
        if is_shard(like):
            return padded_with(self.shard(x, like.shape), 0, self.topology)
        return self.whole([x])[0]

    def whole(self, values: Sequence[Any]) -> list[Any]:
        new = {id(x): x for x in values if is_shard(x) and id(x) not in self.gathered}
        for key, x in all_gather_shards(new, self.topology, self.plan.limits).items():
            self.gathered[key] = new[key], x  # The shard is kept so that its id stays its own.
        for op in sorted({x.op for x in values if isinstance(x, _Partial) and x.total is None}):
            due = [x for x in self.waiting if x.op == op]
            self.waiting = [x for x in self.waiting if x.op != op]
            totals = all_reduce([x.term for x in due], self.topology.shard_axis, op)
            for partial, total in zip(due, totals, strict=True):
                partial.total = total
        return [self.gathered[id(x)][1] if is_shard(x) else getattr(x, "total", x) for x in values]


def _is_term(x: Any) -> bool:
    return isinstance(x, _Partial) and x.op == "sum" and x.total is None
