"""Carrying a plan over to the trace of a single row.

JAX leaves out broadcasts and reshapes that change nothing, so a trace of one row cannot be read
beside others. But a single row is either real or padding, so its reductions need no row axis: it is
enough to find them again.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend import core

from dpjax._jaxpr import primitives
from dpjax._jaxpr.interpret import open_jaxpr, shape_of
from dpjax._rows.facts import REWRITTEN, Kind, Plan, Site, Sites, Step
from dpjax._rows.rules.counts import Count
from dpjax._rows.side_by_side import Unfollowed


def for_single_row(plan: Plan, jaxpr: Any, active: Sites) -> Plan:
    """A plan for `jaxpr` with the `active` sites of `plan`. Raises `Unfollowed` if one is lost."""
    opened = open_jaxpr(jaxpr)
    steps = [Step([eqn], []) for eqn in opened.eqns]
    ours, theirs = defaultdict(list), defaultdict(list)
    for i, eqn in enumerate(opened.eqns):
        ours[_key(eqn)].append(i)
    for step in plan.steps:
        theirs[_key(step.eqns[0])].append(step)
    for key, known in theirs.items():
        if any(step.within & active for step in known) and len(known) != len(ours[key]):
            raise Unfollowed
        for step, i in zip(known, ours[key], strict=False):
            if step.within & active:
                steps[i] = _moved(step, opened.eqns[i], active)
    if any(site.bit & active for site in plan.consts.values()):
        raise Unfollowed
    if len(opened.outvars) != len(plan.results):
        raise Unfollowed
    literals = _counts(plan.literals, opened.outvars, active)
    return dataclasses.replace(plan, jaxpr=jaxpr, steps=steps, consts={}, literals=literals)


def _key(eqn: core.JaxprEqn) -> tuple[Any, ...]:
    return eqn.primitive, eqn.params.get("name"), len(eqn.invars), len(eqn.outvars)


def _counts(literals: dict[int, Site], atoms: Sequence[Any], active: Sites) -> dict[int, Site]:
    found = {i: site for i, site in literals.items() if site.bit & active}
    for i, site in found.items():
        if (
            not isinstance(site.count, Count)
            or site.count.shift
            or not isinstance(atoms[i], core.Literal)
        ):
            raise Unfollowed
        if not np.isclose(float(atoms[i].val), site.count.factor, rtol=1e-2, atol=0):
            raise Unfollowed
    return found


def _moved(step: Step, eqn: core.JaxprEqn, active: Sites) -> Step:
    own = [step.site, step.moves, *(site for site, _ in step.positions.values())]
    for site in (site for site in own if site and site.bit & active):
        reduces = site.kind is Kind.REDUCTION
        if reduces and shape_of(eqn.outvars[0]) != shape_of(step.eqns[0].outvars[0]):
            raise Unfollowed
        if not reduces and site.kind not in REWRITTEN:
            raise Unfollowed
        if len(shape_of(eqn.outvars[0])) != len(shape_of(step.eqns[0].outvars[0])):
            raise Unfollowed
    bodies = eqn.params.get("branches") or [eqn.params.get("jaxpr") or primitives.callee(eqn)]
    if eqn.primitive is lax.while_p:
        bodies = [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]]
    inner = [for_single_row(p, j, active) for p, j in zip(step.inner, bodies, strict=False)]
    literals = _counts(step.literals, eqn.invars, active)
    return dataclasses.replace(step, eqns=[eqn], inner=inner, literals=literals)
