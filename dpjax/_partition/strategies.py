"""Strategies: the ways to run one operation on shards, derived from the table of rules.

The partitioners of rows, of weights and of optimizers, and the check of sparse optimizers, all
take their strategies from here.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from dpjax._core.placement import Split
from dpjax._jaxpr.atoms import atoms_of, rank_of, shape_of, size_of
from dpjax._jaxpr.axes import AxisLabels
from dpjax._jaxpr.primitives import Trait, axis_labels, has, is_collective

_RESULT_SIZES = "shape", "new_sizes"
_OPERAND_SIZES = "start_indices", "limit_indices", "slice_sizes"
"""The parameters of primitives that have an entry for each axis of the result, or the operand."""


class Strategy(NamedTuple):
    """A way to run an operation on shards: how its operands and results are split.

    None stands for a value that is not split.
    """

    operands: list[Split | None]
    results: list[Split | None]
    op: str | None = None
    """The `op` of the `Partial` result, if the split axis is reduced."""


def along(
    eqns: Sequence[core.JaxprEqn],
    labels: AxisLabels,
    label: Hashable,
    can_split: Callable[[list[int]], bool],
    inner: int | None = 1,
) -> Strategy | None:
    """The strategy that splits every axis with `label`, if there is one.

    `eqns` is one equation in one or more traces, and `can_split` takes an axis's length in each.
    """
    if label is None:
        return None
    broadcasts = has(eqns[0], Trait.ELEMENTWISE | Trait.RANDOM | Trait.CALLBACK)
    splits: list[Split | None] = []
    for own, *atoms in zip(labels.operands + labels.results, *map(atoms_of, eqns), strict=True):
        lengths = [shape_of(x)[own.index(label)] for x in atoms] if label in own else []
        if not lengths or (broadcasts and set(lengths) == {1}):
            splits.append(None)
        elif can_split(lengths):
            splits.append(Split(own.index(label), inner))
        else:
            return None
    operands, results = splits[: len(labels.operands)], splits[len(labels.operands) :]
    if any(results) and all(split or i in labels.shared for i, split in enumerate(results)):
        return Strategy(operands, results)
    return Strategy(operands, results, labels.op) if labels.op and not any(results) else None


def resized(
    eqn: core.JaxprEqn, strategy: Strategy, own_size: Callable[[str, int], int]
) -> core.JaxprEqn:
    """The equation for shards. `own_size(parameter, axis)` gives each size on a split axis."""
    arrays: dict[str, tuple[Any, Split | None]] = {}
    arrays |= dict.fromkeys(_RESULT_SIZES, (eqn.outvars[0], strategy.results[0]))
    arrays |= dict.fromkeys(_OPERAND_SIZES, (eqn.invars[0], strategy.operands[0]))
    params = dict(eqn.params)
    for name, (atom, split) in arrays.items():
        # The shape of a draw leaves out the axes of its keys, and only those can be split.
        if split and name in params and len(params[name]) == rank_of(atom):
            sizes = list(params[name])
            sizes[split.axis] = own_size(name, split.axis)
            params[name] = tuple(sizes)
    return eqn.replace(params=params)


def for_shards(eqn: core.JaxprEqn, splits: Sequence[Split | None], shards: int) -> Strategy | None:
    """`by_labels`, unless a result outgrows the split operands, which are cheaper to gather."""
    given = sum(size_of(v) for v, split in zip(eqn.invars, splits, strict=True) if split)
    return None if any(size_of(v) > given for v in eqn.outvars) else by_labels(eqn, splits, shards)


def by_labels(eqn: core.JaxprEqn, splits: Sequence[Split | None], shards: int) -> Strategy | None:
    """The strategy that leaves the largest split operand as it is, in `shards` shards."""
    split = [(i, own.axis) for i, own in enumerate(splits) if own]
    if not split or has(eqn, Trait.KERNEL) or is_collective(eqn):
        return None
    largest, axis = max(split, key=lambda pair: size_of(eqn.invars[pair[0]]))
    if eqn.primitive is lax.reshape_p:
        return _reshaped(eqn, axis, shards)
    if (labels := axis_labels(eqn)) is None:
        return None
    length = shape_of(eqn.invars[largest])[axis]
    strategy = along([eqn], labels, labels.operands[largest][axis], [length].__eq__)
    # Each shard of a scatter's updates would add the array that they go into once more.
    return None if strategy and strategy.op and has(eqn, Trait.SCATTERS) else strategy


def on_shards(eqn: core.JaxprEqn, strategy: Strategy, shards: int) -> core.JaxprEqn:
    """The equation for one of `shards` equal shards, which may together be padded."""
    return resized(eqn, strategy, lambda name, axis: -(-eqn.params[name][axis] // shards))


def _reshaped(eqn: core.JaxprEqn, axis: int, shards: int) -> Strategy | None:
    """The strategy for a reshape, if it has one.

    The shards stay contiguous only along the new axis that starts where theirs did.
    """
    if eqn.params["dimensions"] is not None:
        return None
    before, after = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    for new, length in enumerate(after):
        divides = length == before[axis] or not (length % shards or before[axis] % shards)
        if divides and math.prod(after[:new]) == math.prod(before[:axis]):
            return Strategy([Split(axis)], [Split(new)])
    return None
