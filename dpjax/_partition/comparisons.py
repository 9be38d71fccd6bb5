"""Making comparisons with an entry of the batch hold across stages.

In `losses >= jnp.sort(losses)[k]` or `x - x.max() >= 0`, one row is compared with itself. The
*threshold* comes from an earlier stage. If the other side were computed again, its last bit might
differ, and that row land on the wrong side. So the earlier stage keeps a *copy* of that side.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._jaxpr.atoms import is_kind, variables
from dpjax._jaxpr.control_flow import Dependence
from dpjax._jaxpr.primitives import Trait, has, with_nested
from dpjax._jaxpr.programs import needed
from dpjax._jaxpr.work import multiplications

Stages = Mapping[Any, int]
"""The number of a stage, for each of some variables."""


def with_copies(
    eqns: Sequence[core.JaxprEqn], picks: Stages, earliest: Stages, by_rows: Collection[Any]
) -> tuple[list[core.JaxprEqn], dict[int, list[Any]]]:
    """The equations, changed to read copies, and the copies that each stage must make.

    Args:
        eqns: The step of one micro-batch.
        picks: The stage that finds each extreme, and that gathers each value's rows.
        earliest: The first stage that can compute each variable.
        by_rows: The variables that are computed from the micro-batch's own rows.
    """
    if not picks:
        return list(eqns), {}
    follows = _stages_followed(eqns, picks)
    copies: dict[Any, dict[int, Any]] = {}
    for v, thresholds in _compared(eqns, follows, by_rows):
        stage = max(follows[threshold] for threshold in thresholds)
        if earliest[v] <= stage and stage not in copies.get(v, ()):
            # A value that needs more of the model than its threshold does is not its source.
            further, _ = needed(eqns, [v], given=needed(eqns, thresholds)[1])
            if not any(map(multiplications, further)):
                copies.setdefault(v, {})[stage] = core.Var(v.aval)

    def operand(v: Any, stage: int) -> Any:
        """What an equation that follows `stage` reads in place of `v`.

        All such equations read the copy, since the gradient of `minimum(x, threshold)` compares
        `x` with the result too.
        """
        if isinstance(v, core.Literal):
            return v
        made = [own for own in copies.get(v, ()) if own <= stage]
        return copies[v][max(made)] if made else v

    rewritten, by_stage = [], dict[int, list[Any]]()
    for eqn in eqns:
        stage = max((follows.get(v, -1) for v in variables(eqn.invars)), default=-1)
        rewritten.append(eqn.replace(invars=[operand(v, stage) for v in eqn.invars]))
        for v in eqn.outvars:
            for own, copy in copies.get(v, {}).items():
                wired = eqn.replace(invars=[v], outvars=[copy], effects=set())
                rewritten.append(wired.replace(primitive=lax.copy_p, params={}))
                by_stage.setdefault(own, []).append(copy)
    return rewritten, by_stage


def _stages_followed(eqns: Sequence[core.JaxprEqn], picks: Stages) -> Stages:
    """For each variable that is computed from `picks`, the last of their stages."""
    follows = dict(picks)
    for eqn in eqns:
        if stages := [follows[v] for v in variables(eqn.invars) if v in follows]:
            follows |= {v: max(stages) for v in eqn.outvars if v not in picks}
    return follows


def _compared(
    eqns: Sequence[core.JaxprEqn], follows: Stages, by_rows: Collection[Any]
) -> Iterator[tuple[Any, list[Any]]]:
    """Each per-row float that meets thresholds on its way to a comparison, with those."""
    # These floats may differ between stages. `minimum(x, x.max())` is one, since it reads `x`.
    # `maxima[labels]` is not, since it only moves an earlier stage's entries.
    recomputed = set[Any]()
    leads = _leading_to_comparisons(eqns)
    for eqn in eqns:
        is_later = any(v in follows for v in variables(eqn.invars))
        if not is_later or not recomputed.isdisjoint(variables(eqn.invars)):
            recomputed.update(v for v in eqn.outvars if v in by_rows and is_kind(v, jnp.floating))
        if not is_later:
            continue
        for sides in _Meetings(leads).of(eqn):
            fixed = (side for side in sides if recomputed.isdisjoint(side))
            if thresholds := [v for side in fixed for v in side if v in follows]:
                yield from ((v, thresholds) for side in sides for v in side if v in recomputed)


def _leading_to_comparisons(eqns: Sequence[core.JaxprEqn]) -> set[Any]:
    """The results of comparisons, and the floats that reach one entry by entry in their scope."""
    leads = set[Any]()
    for eqn in reversed([own for outer in eqns for own in with_nested(outer)]):
        if has(eqn, Trait.COMPARES):
            leads.update(eqn.outvars)
        if has(eqn, Trait.FUSIBLE) and not leads.isdisjoint(eqn.outvars):
            leads.update(v for v in variables(eqn.invars) if is_kind(v, jnp.floating))
    return leads


class _Meetings(Dependence):
    """Finds the elementwise operations, in or inside an equation, whose results are compared."""

    def __init__(self, leads: Collection[Any]) -> None:
        self.leads, self.found = leads, list[list[int]]()

    def of(self, eqn: core.JaxprEqn) -> list[list[list[Any]]]:
        """For each of them and each of its sides, the operands of `eqn` that it is made from."""
        self.equation(eqn, [1 << i for i in range(len(eqn.invars))])

        def operands(bits: int) -> list[Any]:
            return variables(v for i, v in enumerate(eqn.invars) if bits >> i & 1)

        return [list(map(operands, sides)) for sides in self.found]

    def operation(self, eqn: core.JaxprEqn, args: list[int]) -> list[int]:
        if has(eqn, Trait.ELEMENTWISE) and eqn.outvars[0] in self.leads:
            self.found.append(args)
        # A product is rounded anew whatever it reads, so copying a layer's input would not help.
        return super().operation(eqn, [] if has(eqn, Trait.PRODUCT) else args)
