"""Running one operation on a *tile*: a range of positions along one axis.

The table of rules says along which axes that gives the same values as on whole arrays. A function
with a custom derivative is followed on its way back too, which may mix what its value does not.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._core.placement import Split
from dpjax._jaxpr.atoms import atoms_of, has_gradient, shape_of, variables
from dpjax._jaxpr.interpret import bind
from dpjax._jaxpr.primitives import Trait, axis_labels, callee, has, is_collective, is_identity
from dpjax._jaxpr.programs import Program, flattened, needed
from dpjax._partition import strategies
from dpjax._partition.strategies import Strategy
from dpjax._runtime.compat import has_side_effects

Splits = list[Split | None]
Key = tuple[Any, Split | None]
"""A variable, and the axis along which a tile of it is meant. With None it is the whole value."""


class Step(NamedTuple):
    eqn: core.JaxprEqn
    strategy: Strategy
    bodies: tuple["Body", ...] = ()
    """For a call, its forward and its backward pass."""


class Body(NamedTuple):
    inputs: list[Key]
    steps: list[Step]
    outputs: list[Key]


def split_of(splits: dict[Any, Split], atom: Any) -> Split | None:
    return None if isinstance(atom, core.Literal) else splits.get(atom)


def step_from(eqn: core.JaxprEqn, given: Splits) -> Step | None:
    """The step that takes tiles of the operands that are `given` as such, if there is one."""
    place, split = next((i, split) for i, split in enumerate(given) if split)
    step = _step(eqn, place, split.axis)
    pairs = zip(given, step.strategy.operands, strict=True) if step else ()
    return step if all(own in (None, wanted) for own, wanted in pairs) else None


def step_to(eqn: core.JaxprEqn, var: Any, axis: int) -> Step | None:
    """The step that makes a tile of the result `var`, if there is one."""
    place = eqn.outvars.index(var)
    step = _step(eqn, len(eqn.invars) + place, axis)
    return step if step and step.strategy.results[place] == Split(axis) else None


def _step(eqn: core.JaxprEqn, place: int, axis: int) -> Step | None:
    """The step that tiles `axis` of the operand or result that has this `place` among them all."""
    if has_side_effects(eqn) or has(eqn, Trait.KERNEL | Trait.FOREIGN) or is_collective(eqn):
        return None
    shape = shape_of(atoms_of(eqn)[place])
    if callee(eqn) is not None:
        return _call(eqn, [Split(axis) if shape_of(v) == shape else None for v in eqn.invars])
    strategy = _strategy(eqn, place, axis)
    return strategy and Step(eqn, strategy)


def _strategy(eqn: core.JaxprEqn, place: int, axis: int) -> Strategy | None:
    shapes = list(map(shape_of, atoms_of(eqn)))
    length = shapes[place][axis]
    if eqn.primitive is lax.iota_p:
        return Strategy([], [Split(axis)])
    if is_identity(eqn):
        own = [
            Split(axis) if i == place % len(eqn.invars) else None for i in range(len(eqn.invars))
        ]
        return Strategy(own, own)
    if eqn.primitive is lax.reshape_p:
        before = math.prod(shapes[place][:axis])
        splits = [_axis_after(before, shape) for shape in shapes]
        is_contiguous = all(splits) and eqn.params["dimensions"] is None
        return Strategy(splits[:1], splits[1:]) if is_contiguous else None
    if eqn.primitive is lax.broadcast_in_dim_p and place:
        axes = list(eqn.params["broadcast_dimensions"])
        if axis not in axes or shapes[0][axes.index(axis)] == 1:
            return Strategy([None], [Split(axis)])
    if (labels := axis_labels(eqn)) is None:
        return None
    label = (labels.operands + labels.results)[place][axis]
    strategy = strategies.along([eqn], labels, label, [length].__eq__)
    # Without a tiled operand, each tile of a draw would get the same numbers.
    if not strategy or not any(strategy.operands):
        return None
    # A lookup stays outside, where the passes for sparse and for sharded tables can see it.
    if eqn.primitive is lax.gather_p and not strategy.operands[0]:
        return None
    is_total = has(eqn, Trait.REDUCES) or (eqn.primitive is lax.dot_general_p and not shapes[-1])
    return None if strategy.op and not is_total else strategy


def _axis_after(entries: int, shape: tuple[int, ...]) -> Split | None:
    """The axis, longer than one, before which the others have that many `entries` together."""
    found = (d for d, length in enumerate(shape) if length > 1 and math.prod(shape[:d]) == entries)
    return next(map(Split, found), None)


def _call(eqn: core.JaxprEqn, operands: Splits) -> Step | None:
    forward = _body(callee(eqn), operands) if any(operands) else None
    if not forward or any(step.strategy.op for step in forward.steps):
        return None
    results = [split for _, split in forward.outputs]
    inputs, outputs = _with_gradients(eqn.invars), _with_gradients(eqn.outvars)
    if not all(results[i] for i in outputs):
        return None

    def pullback(args: list[Any], cotangents: list[Any]) -> list[Any]:
        def fn(own: dict[int, Any]) -> list[Any]:
            values = bind(eqn, [own.get(i, x) for i, x in enumerate(args)])
            return [values[i] for i in outputs]

        return jax.tree.leaves(jax.vjp(fn, {i: args[i] for i in inputs})[1](cotangents))

    types = [v.aval for v in eqn.invars], [eqn.outvars[i].aval for i in outputs]
    try:
        jaxpr = jax.make_jaxpr(pullback)(*types)
    except Exception:  # A function that is never differentiated may have a rule that raises.
        return None
    backward = _body(jaxpr, operands + [results[i] for i in outputs])
    if not backward:
        return None
    grads = dict(zip(inputs, backward.outputs, strict=True))
    wanted = [split or (grads[i][1] if i in grads else None) for i, split in enumerate(operands)]
    if wanted != operands:  # An operand of another shape, such as a weight for each position.
        return _call(eqn, wanted)
    # The gradient of an operand that all tiles read must be the sum of their terms.
    sums = [step.eqn.outvars[0] for step in backward.steps if step.strategy.op == "sum"]
    for i, (var, split) in grads.items():
        is_sum = any(var is x for x in sums)
        if split not in (None, operands[i]) or is_sum == bool(operands[i]):
            return None
    backward = backward._replace(outputs=[(var, operands[i]) for i, (var, _) in grads.items()])
    return Step(eqn, Strategy(operands, results), (forward, backward))


def _with_gradients(atoms: Sequence[Any]) -> list[int]:
    return [i for i, v in enumerate(atoms) if variables([v]) and has_gradient(v)]


def _body(jaxpr: Any, given: Splits) -> Body | None:
    """The steps of a whole jaxpr, or None if any of them needs more than a tile."""
    program: Program = flattened(jaxpr, lambda eqn: callee(eqn) is not None)
    if any(map(has_side_effects, program.eqns)):
        return None
    inputs = list(zip(program.invars, given, strict=True))
    splits, partial, steps = {v: split for v, split in inputs if split}, set[Any](), []
    for eqn in needed(program.eqns, program.outvars)[0]:
        own = [split_of(splits, v) for v in eqn.invars]
        step = (
            step_from(eqn, own) if any(own) else Step(eqn, Strategy(own, [None] * len(eqn.outvars)))
        )
        if not step or partial.intersection(variables(eqn.invars)):
            return None
        if step.strategy.op not in (None, "sum"):
            return None
        steps.append(step)
        partial.update(eqn.outvars if step.strategy.op else ())
        splits.update((v, split) for v, split in results_of(step) if split)
    return Body(inputs, steps, [(v, split_of(splits, v)) for v in program.outvars])


def operands_of(step: Step) -> list[Key]:
    return list(zip(step.eqn.invars, step.strategy.operands, strict=True))


def results_of(step: Step) -> list[Key]:
    return list(zip(step.eqn.outvars, step.strategy.results, strict=True))


def lengths(steps: Sequence[Step]) -> Iterator[int]:
    """The lengths of all tiled axes. They differ where a reshape merges the axis with others."""
    for step in steps:
        keys = operands_of(step) + results_of(step)
        yield from (shape_of(v)[split.axis] for v, split in keys if split)
        for body in step.bodies:
            yield from lengths(body.steps)


class Tile(NamedTuple):
    """`size` positions from `start`, on an axis that has `positions` of them."""

    start: Any
    size: int
    positions: int

    def offset(self, length: int) -> Any:
        return self.start * (length // self.positions)

    def length(self, whole: int) -> int:
        return -(-whole * self.size // self.positions)

    def of(self, x: Any, split: Split | None) -> Any:
        if split is None:
            return x
        whole = jnp.shape(x)[split.axis]
        return lax.dynamic_slice_in_dim(x, self.offset(whole), self.length(whole), split.axis)


def run(body: Body, tile: Tile, args: Sequence[Any]) -> list[Any]:
    """The body's outputs for one tile. `args` are cut as its inputs say."""
    values = dict(zip(body.inputs, args, strict=True))

    def read(atom: Any, split: Split | None) -> Any:
        if isinstance(atom, core.Literal):
            return tile.of(atom.val, split)
        if (atom, split) in values:
            return values[atom, split]
        return tile.of(values[atom, None], split)

    for step in body.steps:
        results = _apply(step, tile, [read(*key) for key in operands_of(step)])
        values.update(zip(results_of(step), results, strict=True))
    return [read(*key) for key in body.outputs]


def _apply(step: Step, tile: Tile, args: list[Any]) -> list[Any]:
    eqn, strategy, bodies = step
    if bodies:
        return _apply_call(step, tile, args)
    if not any(strategy.results) and not strategy.op:
        return bind(eqn, args)
    if eqn.primitive is lax.iota_p:
        shape, axis = list(eqn.params["shape"]), strategy.results[0].axis  # type: ignore[union-attr]
        offset = tile.offset(shape[axis]) if axis == eqn.params["dimension"] else 0
        shape[axis] = tile.length(shape[axis])
        numbers = lax.broadcasted_iota(jnp.int32, shape, eqn.params["dimension"]) + offset
        return [numbers.astype(eqn.params["dtype"])]
    resized = strategies.resized(eqn, strategy, lambda name, d: tile.length(eqn.params[name][d]))
    return bind(resized, args)


def _apply_call(step: Step, tile: Tile, args: list[Any]) -> list[Any]:
    forward, backward = step.bodies
    inputs, outputs = _with_gradients(step.eqn.invars), _with_gradients(step.eqn.outvars)

    @jax.custom_vjp
    def call(start: Any, *args: Any) -> list[Any]:
        return run(forward, tile._replace(start=start), args)

    def pullback(residuals: tuple[Any, ...], cotangents: list[Any]) -> tuple[Any, ...]:
        start, *args = residuals
        given = [*args, *(cotangents[i] for i in outputs)]
        grads = dict(zip(inputs, run(backward, tile._replace(start=start), given), strict=True))
        return None, *(grads.get(i) for i in range(len(args)))

    call.defvjp(lambda *args: (call(*args), args), pullback)
    return call(tile.start, *args)
