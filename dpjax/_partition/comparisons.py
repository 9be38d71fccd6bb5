"""Making comparisons with an entry of the batch hold across stages.

In `losses >= jnp.sort(losses)[k]` or `x == x.max()`, one row is compared with itself. The
*threshold* comes from an earlier stage. If the other side were computed again, its last bit might
differ, and that row be lost. So the comparison reads a copy, which the earlier stage keeps for it.
"""

import collections
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._jaxpr.atoms import is_kind, variables
from dpjax._jaxpr.primitives import Trait, has, holds
from dpjax._jaxpr.programs import needed
from dpjax._jaxpr.work import multiplications

Stages = Mapping[Any, int]
"""The number of a stage, for each of some variables."""


def with_copies(
    eqns: Sequence[core.JaxprEqn], picks: Stages, earliest: Stages, by_rows: Collection[Any]
) -> tuple[list[core.JaxprEqn], dict[int, list[Any]]]:
    """The equations with comparisons that read copies, and the copies that each stage must make.

    Args:
        eqns: The step of one micro-batch.
        picks: The stage that finds each extreme, and that gathers each value's rows.
        earliest: The first stage that can compute each variable.
        by_rows: The variables that are computed from the micro-batch's own rows.
    """

    def can_copy(v: Any, thresholds: Stages) -> bool:
        """Whether the thresholds' stage can copy `v` without running any more of the model."""
        if v not in by_rows or earliest[v] > max(thresholds.values()):
            return False
        further, _ = needed(eqns, [v], given=needed(eqns, list(thresholds))[1])
        return is_kind(v, jnp.floating) and not any(map(multiplications, further))

    rewritten, copies = [], collections.defaultdict[int, dict[Any, Any]](dict)
    for eqn, thresholds in _with_thresholds(eqns, picks, by_rows):
        if thresholds:
            own = copies[max(thresholds.values())]
            for v in variables(eqn.invars):
                if v not in own and can_copy(v, thresholds):
                    own[v] = core.Var(v.aval)
                    copy = eqn.replace(invars=[v], outvars=[own[v]], effects=set())
                    rewritten.append(copy.replace(primitive=lax.copy_p, params={}))
            operands = [own.get(v, v) if isinstance(v, core.Var) else v for v in eqn.invars]
            eqn = eqn.replace(invars=operands)
        rewritten.append(eqn)
    return rewritten, {stage: list(own.values()) for stage, own in copies.items()}


def _with_thresholds(
    eqns: Sequence[core.JaxprEqn], picks: Stages, by_rows: Collection[Any]
) -> Iterator[tuple[core.JaxprEqn, Stages]]:
    """Each equation, with any thresholds that it compares and the stages that they come from."""
    picked = dict(picks)
    compared = {v for eqn in eqns if has(eqn, Trait.COMPARES) for v in variables(eqn.invars)}
    rounded = set[Any]()  # What each stage may round in its own way, and so is no threshold.
    for eqn in eqns:
        given = {v: picked[v] for v in variables(eqn.invars) if v in picked}
        if given:
            picked |= {v: max(given.values()) for v in eqn.outvars if v not in picks}
        if not given or not rounded.isdisjoint(variables(eqn.invars)):
            rounded.update(v for v in eqn.outvars if v in by_rows and is_kind(v, jnp.floating))

        is_compared_difference = eqn.primitive is lax.sub_p and eqn.outvars[0] in compared
        if has(eqn, Trait.COMPARES) or is_compared_difference:
            yield eqn, {v: stage for v, stage in given.items() if v not in rounded}
        elif given and holds(eqn, Trait.COMPARES):
            # A per-row operand of a loop or a checkpoint may be a cotangent. Were that taken for
            # a threshold, a layer's activations would be kept for all micro-batches.
            yield eqn, {v: stage for v, stage in given.items() if v not in by_rows}
        else:
            yield eqn, {}
