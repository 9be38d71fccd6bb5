"""A region of matrix work as *tasks*: one for each matrix of a stack, or else one for all of it.

The table of rules shows whether a stack's matrices are independent. The region is run on one of
them, and has a single task if any operation needs more than that.
"""

import contextlib
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from dpjax._core.placement import REPLICATED, Split, axis_of
from dpjax._jaxpr.atoms import dtype_of, rank_of, shape_of, size_of
from dpjax._jaxpr.control_flow import Reports, bodies, rebuild, scan_operands
from dpjax._jaxpr.interpret import bind, constants, interpret
from dpjax._jaxpr.programs import Program
from dpjax._partition import strategies
from dpjax._partition.shards.matrix_work import matrix_flops


class Tasks(NamedTuple):
    region: Program
    length: int
    """The number of tasks."""
    stacked: list[bool]
    """For each of the region's inputs, whether each task has one entry of its first axis."""
    jaxpr: Any
    """One task, from its number and its inputs to its results."""

    @property
    def flops(self) -> float:
        """The FLOPs of one task."""
        return sum(map(matrix_flops, self.region.eqns)) / self.length

    def kind(self) -> Hashable:
        """What is equal for two regions only if their tasks are the same function."""
        values = (np.asarray(x).tobytes() for x in constants(self.jaxpr))
        return str(self.jaxpr), *values, *self.stacked


def tasks_of(region: Program) -> Tasks:
    def traced(count: int, stacked: list[bool], task: Any) -> Tasks:
        types = (
            jax.ShapeDtypeStruct(
                shape_of(v)[1:] if own else shape_of(v), dtype_of(v), weak_type=v.aval.weak_type
            )
            for v, own in zip(region.invars, stacked, strict=True)
        )
        return Tasks(region, count, stacked, jax.make_jaxpr(task)(np.int32(0), *types))

    stacks = [v for v in region.invars if rank_of(v) > 2]
    count = shape_of(max(stacks, key=size_of))[0] if stacks else 1
    stacked = [rank_of(v) > 2 and shape_of(v)[0] == count for v in region.invars]

    def one_matrix(number: jax.Array, *args: jax.Array) -> list[jax.Array]:
        given = [_Part(x[None], 0) if own else x for x, own in zip(args, stacked, strict=True)]
        results = _OneMatrix(number, count).run(region, given)
        if not all(isinstance(x, _Part) and x.axis == 0 and len(x.data) == 1 for x in results):
            raise _MixesMatrices
        return [x.data[0] for x in results]

    if count > 1:
        with contextlib.suppress(_MixesMatrices):
            return traced(count, stacked, one_matrix)
    return traced(1, [False] * len(stacked), lambda _, *args: interpret(region, args, bind))


class _MixesMatrices(Exception):
    """No rule shows that an operation treats each matrix of the stack by itself."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Part:
    """One task's part of an array, cut along `axis`."""

    data: jax.Array
    axis: int = dataclasses.field(metadata={"static": True})


def _axis(x: Any) -> int | None:
    return x.axis if isinstance(x, _Part) else None


class _OneMatrix:
    """Evaluates jaxprs whose values are whole arrays, or `_Part`s of task `number` of `count`."""

    def __init__(self, number: jax.Array, count: int) -> None:
        self.number, self.count = number, count

    def run(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        return interpret(jaxpr, args, self._equation)

    def _cut(self, x: Any, axis: int | None) -> Any:
        """`x` as a part along `axis`, or whole if that is None."""
        if _axis(x) == axis:
            return x
        if axis is None or isinstance(x, _Part):
            raise _MixesMatrices
        length = jnp.shape(x)[axis] // self.count
        return _Part(lax.dynamic_slice_in_dim(x, self.number * length, length, axis), axis)

    def _equation(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        splits = [Split(x.axis) if isinstance(x, _Part) else None for x in args]
        if not any(splits):
            return bind(eqn, args)
        if eqn.primitive is lax.scan_p:
            return self._scan(eqn, args)
        if eqn.primitive is lax.cond_p:
            return self._cond(eqn, args)
        if len(bodies(eqn)) == 1:
            return self.run(bodies(eqn)[0], args)
        strategy = strategies.by_labels(eqn, splits, self.count)
        if strategy is None or strategy.op:
            raise _MixesMatrices
        operands = map(
            self._cut, args, (axis_of(split or REPLICATED) for split in strategy.operands)
        )
        results = bind(
            strategies.on_shards(eqn, strategy, self.count), jax.tree.leaves(list(operands))
        )
        placed = zip(results, strategy.results, strict=True)
        return [_Part(x, split.axis) if split else x for x, split in placed]

    def _axes(self, jaxpr: Any, args: list[Any]) -> list[int | None]:
        """The axes along which a body's results are cut."""
        return list(map(_axis, jax.eval_shape(lambda: self.run(jaxpr, args))))

    def _scan(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        (consts, carry, xs), (body,) = scan_operands(eqn, args), bodies(eqn)
        if any(isinstance(x, _Part) for x in xs):
            return self._map(eqn, consts, carry, xs)
        if not eqn.params["length"]:
            raise _MixesMatrices
        # A carry that starts whole, such as the identity, is cut if any round would cut it.
        while True:
            axes = list(map(_axis, carry))
            after = self._axes(body, [*consts, *carry, *(x[0] for x in xs)])
            pairs = zip(carry, after, strict=False)
            carry = [x if axis is None else self._cut(x, axis) for x, axis in pairs]
            if axes == list(map(_axis, carry)):
                break

        def one_round(_: int, operands: list[Any], __: None) -> tuple[list[Any], Reports]:
            results = self.run(body, operands)
            return [*map(self._cut, results, axes), *results[len(axes) :]], {}

        results = rebuild(eqn, [*consts, *carry, *xs], one_round)[0]
        stacks = (
            _Part(y.data, y.axis + 1) if isinstance(y, _Part) else y for y in results[len(carry) :]
        )
        return [*results[: len(carry)], *stacks]

    def _map(
        self, eqn: core.JaxprEqn, consts: list[Any], carry: list[Any], xs: list[Any]
    ) -> list[Any]:
        """A scan over the stack itself. Without a carry, its rounds are independent."""
        if carry or any(isinstance(x, _Part) for x in consts):
            raise _MixesMatrices
        own = [self._cut(x, 0).data for x in xs]
        shorter = eqn.replace(params=eqn.params | {"length": len(own[0])})
        return [_Part(y, 0) for y in bind(shorter, [*consts, *own])]

    def _cond(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        each = zip(*(self._axes(branch, args[1:]) for branch in bodies(eqn)), strict=True)
        axes = [next((axis for axis in own if axis is not None), None) for own in each]

        def branch(i: int, operands: list[Any], _: None) -> tuple[list[Any], Reports]:
            return list(map(self._cut, self.run(bodies(eqn)[i], operands), axes)), {}

        return rebuild(eqn, args, branch)[0]
