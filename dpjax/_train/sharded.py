"""Running an optimizer on one piece of each array (ZeRO-1).

The optimizer is traced on whole arrays, so its masks and shapes are the usual ones. Elementwise
operations then run on pieces, and full reductions on pieces and a collective. Anything else gathers
its operands first, which keeps every optimizer exact.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.extend import core

from dpjax._collectives.costs import Sizes
from dpjax._collectives.pieces import Piece, is_piece, own_piece, padded_with, wholes
from dpjax._collectives.reduce import all_reduce
from dpjax._jaxpr.interpret import bind, interpret
from dpjax._jaxpr.primitives import ELEMENTWISE
from dpjax._train.lazy import Update
from dpjax._train.sending import is_shared_out
from dpjax._trees import PyTree, is_inexact
from dpjax._world.join import AXIS

OBJECTIVE = "dpjax_objective"
"""The name of the `jit` around a loss that the optimizer evaluates."""
# How devices combine each reduction, and a value that does not change it.
_REDUCTIONS: dict[str, tuple[Any, Any]] = {
    "reduce_sum": ("sum", 0),
    "reduce_max": ("max", -jnp.inf),
    "reduce_min": ("min", jnp.inf),
    "reduce_or": ("max", False),
    "reduce_and": ("min", True),
}


@dataclasses.dataclass(eq=False)
class _Partial:
    """This device's term of a scalar. It is sent when needed, with all others that are waiting."""

    term: jax.Array
    op: Any
    total: jax.Array | None = None


def on_pieces(update: Update, optimizer: optax.GradientTransformation, sizes: Sizes) -> Update:
    """`update`, for gradients that may be `Piece`s and this device's part of the state."""

    def run(grads: PyTree, params: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
        shapes = jax.eval_shape(optimizer.init, params)
        stored, structure = jax.tree.flatten(opt_state)
        state = [
            Piece(x, whole.shape) if is_shared_out(whole, lax.axis_size(AXIS)) else x
            for x, whole in zip(stored, jax.tree.leaves(shapes), strict=True)
        ]
        args = grads, params, jax.tree.structure(shapes).unflatten(state)
        jaxpr = jax.make_jaxpr(update)(*jax.tree.map(_outline, args, is_leaf=is_piece))
        count, scope = len(jax.tree.leaves(params)), _Scope(sizes)
        results = scope.run(jaxpr, jax.tree.leaves(args, is_piece))
        state = [
            padded_with(scope.piece(new, old.shape), 0) if is_piece(old) else scope.whole([new])[0]
            for new, old in zip(results[count:], state, strict=True)
        ]
        new_params = jax.tree.structure(params).unflatten(scope.whole(results[:count]))
        return new_params, structure.unflatten(state)

    return run


def _outline(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, (x.data if is_piece(x) else x).dtype)


class _Scope:
    """Evaluates jaxprs whose values are arrays, `Piece`s or `_Partial`s."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.waiting: list[_Partial] = []
        self.gathered: dict[int, tuple[Piece, jax.Array]] = {}

    def run(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        return interpret(jaxpr, args, self.rule)

    def rule(self, eqn: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if not any(isinstance(x, Piece | _Partial) for x in args):
            return bind(eqn, args)
        # The loss has values that differ by device, so it must see whole parameters.
        if not eqn.outvars or eqn.params.get("name") == OBJECTIVE:
            return bind(eqn, self.whole(args))
        if name in ("jit", "custom_jvp_call"):
            return self.run(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], args)
        if name == "cond":
            return self.cond(eqn, args)
        shape = eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
        if name in _REDUCTIONS and is_piece(args[0]) and shape == ():
            op, neutral = _REDUCTIONS[name]
            if math.isfinite(neutral) or jnp.issubdtype(args[0].data.dtype, jnp.floating):
                return [self.partial(getattr(jnp, op)(padded_with(args[0], neutral)), op)]
        if name == "add" and shape == () and any(map(_is_term, args)):
            return [self.partial(self.term(args[0]) + self.term(args[1]), "sum")]
        if name == "convert_element_type" and _is_term(args[0]) and is_inexact(eqn.outvars[0].aval):
            return [self.partial(bind(eqn, [args[0].term])[0], "sum")]
        if name in ELEMENTWISE and any(is_piece(x) and x.shape == shape for x in args):
            operands = [self.operand(x, shape) for x in args]
            return [Piece(bind(eqn, operands)[0], shape)]
        return bind(eqn, self.whole(args))

    def cond(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        index, *operands = (x if is_piece(x) else self.whole([x])[0] for x in args)
        shapes: list[Any] = [v.aval for v in eqn.outvars]

        def branch(jaxpr: Any) -> Callable[[], list[Any]]:
            def run() -> list[Any]:
                inner = _Scope(self.sizes)  # What a branch computes must not leak out of it.
                return [
                    inner.piece(x, like.shape)
                    if is_shared_out(like, lax.axis_size(AXIS))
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
        return jnp.where(lax.axis_index(AXIS) == 0, x, jnp.zeros_like(x))

    def operand(self, x: Any, shape: tuple[int, ...]) -> Any:
        if is_piece(x) or jnp.shape(x := self.whole([x])[0]):
            return self.piece(x, shape).data
        return x

    def piece(self, x: Any, shape: tuple[int, ...]) -> Piece:
        if is_piece(x) and x.shape == shape:
            return x
        return own_piece(jnp.broadcast_to(self.whole([x])[0], shape))

    def whole(self, values: Sequence[Any]) -> list[Any]:
        new = {id(x): x for x in values if is_piece(x) and id(x) not in self.gathered}
        for piece, x in zip(new.values(), wholes(list(new.values()), self.sizes), strict=True):
            self.gathered[id(piece)] = piece, x
        for op in sorted({x.op for x in values if isinstance(x, _Partial) and x.total is None}):
            due = [x for x in self.waiting if x.op == op]
            self.waiting = [x for x in self.waiting if x.op != op]
            for partial, total in zip(
                due, all_reduce([x.term for x in due], AXIS, op), strict=True
            ):
                partial.total = total
        return [self.gathered[id(x)][1] if is_piece(x) else getattr(x, "total", x) for x in values]


def _is_term(x: Any) -> bool:
    return isinstance(x, _Partial) and x.op == "sum" and x.total is None
