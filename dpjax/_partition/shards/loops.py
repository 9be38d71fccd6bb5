"""Choosing the sharded weights to gather before a loop, where there is no gradient.

A decoding loop reads every weight for every token. Left to the usual rules, a `scan` would gather
each layer again in each round, and a `while_loop` would gather the weights before a cast that the
model makes inside it. So each weight is followed into the loops, through the operations that only
move or pick its entries. Those commute with a cast, which can therefore be made on the shard.

A loop over layers reads each entry once, and its weights are left alone.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from dpjax._core.dtypes import is_floating
from dpjax._jaxpr.atoms import variables
from dpjax._jaxpr.control_flow import bodies, scan_operands, while_operands
from dpjax._jaxpr.interpret import interpret
from dpjax._jaxpr.primitives import Trait, has, is_identity
from dpjax._partition.shards.weights import Weight, is_weight


class _View(NamedTuple):
    """Entries of a weight, on their way to an operation that computes with them."""

    place: int
    """The weight's place among the arguments."""
    dtype: Any = None
    """The dtype of the first cast on the way, if there was one."""
    is_piece: bool = False
    """Whether it is only a part of the weight, such as a layer."""
    in_loop: bool = False
    """Whether all of the weight has gone into a loop."""
    repeats: int = 0
    """The number of enclosing loops whose rounds all read these same entries."""

    def entering_loop(self) -> "_View":
        if self.is_piece and not self.repeats:  # The piece is gathered for this loop by itself.
            return self
        return self._replace(in_loop=True, repeats=self.repeats + 1)


def held_dtypes(jaxpr: Any, args: Sequence[Any], room: float | None) -> dict[int, Any]:
    """The dtype in which to gather each `Weight` of `args` first, by its place.

    None is chosen unless together they take at most `room` bytes. With no `room`, the jaxpr cannot
    run on shards, and all are chosen.
    """
    weights = {place: x for place, x in enumerate(args) if is_weight(x)}
    uses = _uses(jaxpr, [_View(place) if place in weights else None for place in range(len(args))])
    dtypes = {place: _narrowest(x, uses[place]) for place, x in weights.items()}
    if room is None:
        return dtypes

    def nbytes(places: Sequence[int]) -> int:
        return sum(weights[place].size * dtypes[place].itemsize for place in places)

    # A weight that is needed wider elsewhere waits for the loop itself, which chooses again.
    inside = {place: [use for use in uses[place] if use.in_loop] for place in weights}
    looped = [i for i, own in inside.items() if own and _narrowest(weights[i], own) == dtypes[i]]
    held = [place for place in looped if any(use.repeats for use in inside[place])]
    # Of the others, each round picks a piece. A language model's table is held with its layers,
    # but not a table or a stack of layers that is most of the model.
    if nbytes(looped) <= 2 * nbytes(held):
        held = looped
    return {place: dtypes[place] for place in held} if nbytes(held) <= room else {}


def _narrowest(weight: Weight, uses: Sequence[_View]) -> Any:
    """The narrower dtype that all of `uses` cast the weight to, or else its own."""
    dtype, *others = {use.dtype for use in uses} or {None}
    if others or dtype is None or dtype.itemsize >= weight.dtype.itemsize:
        return weight.dtype
    return dtype


def _uses(jaxpr: Any, args: list[_View | None]) -> dict[int, list[_View]]:
    """For each weight, its views as they reach the operations that compute with them."""
    uses = collections.defaultdict(list)

    def use(views: Sequence[_View | None]) -> None:
        for view in filter(None, views):
            uses[view.place].append(view)

    def run(jaxpr: Any, args: Sequence[_View | None]) -> list[_View | None]:
        return interpret(jaxpr, args, rule, lambda _: None)

    def rule(eqn: core.JaxprEqn, args: list[_View | None]) -> list[_View | None]:
        if is_identity(eqn):
            return args
        if any(args) and (inner := bodies(eqn)):
            if eqn.primitive not in (lax.scan_p, lax.while_p, lax.cond_p):
                return run(inner[0], args)
            carried, operands = _operands_of_bodies(eqn, args)
            use(carried)
            for body, own in zip(inner, operands, strict=True):
                use(run(body, own))
        elif args and args[0] and not any(args[1:]) and (view := _moved(eqn, args[0])):
            return [view] * len(eqn.outvars)
        else:
            use(args)
        return [None] * len(eqn.outvars)

    use(run(jaxpr, args))
    return uses


def _operands_of_bodies(eqn: core.JaxprEqn, args: list[Any]) -> tuple[list[Any], list[list[Any]]]:
    """The views that a loop or a cond takes as they are, and those that each of its bodies gets."""

    def entering(views: list[Any]) -> list[Any]:
        return [view and view.entering_loop() for view in views]

    if eqn.primitive is lax.cond_p:
        return args[:1], [args[1:]] * len(bodies(eqn))
    if eqn.primitive is lax.while_p:
        *consts, carry = while_operands(eqn, args)
        return entering(carry), [entering(own) + [None] * len(carry) for own in consts]
    consts, carry, xs = scan_operands(eqn, args)
    layers = [view and view._replace(is_piece=True) for view in xs]
    return entering(carry), [entering(consts) + [None] * len(carry) + layers]


def _moved(eqn: core.JaxprEqn, view: _View) -> _View | None:
    """What the equation makes of its first operand, or None if it computes with the entries."""
    if eqn.primitive is lax.convert_element_type_p:
        if not all(is_floating(x.aval) for x in (*eqn.invars, *eqn.outvars)):
            return None
        return view._replace(dtype=eqn.params["new_dtype"]) if view.dtype is None else view
    if eqn.primitive in (lax.dynamic_slice_p, lax.gather_p, lax.slice_p):
        # An index that is computed is taken to differ between the rounds of one loop.
        repeats = view.repeats - 1 if view.repeats and variables(eqn.invars[1:]) else view.repeats
        return view._replace(is_piece=True, repeats=repeats)
    if not has(eqn, Trait.REARRANGES):
        return None
    return view._replace(is_piece=view.is_piece or len(eqn.outvars) > 1)
