"""Carrying a plan over to the trace of a single row.

JAX leaves out broadcasts and reshapes that change nothing, so a trace of one row cannot be read
beside others. But a single row is either real or padding, so its reductions need no batch axis: it
is enough to find them again.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core

from dpjax._jaxpr.atoms import open_jaxpr, shape_of
from dpjax._jaxpr.control_flow import bodies
from dpjax._partition.rows.counts import Count
from dpjax._partition.rows.facts import REWRITTEN, Kind, RowNode, RowPlan, Site, Sites
from dpjax._partition.rows.side_by_side import Unfollowed


def for_single_row(plan: RowPlan, jaxpr: Any, active: Sites) -> RowPlan:
    """A plan for `jaxpr` with the `active` sites of `plan`. Raises `Unfollowed` if one is lost."""
    opened = open_jaxpr(jaxpr)
    nodes = [RowNode([eqn], []) for eqn in opened.eqns]
    ours, theirs = defaultdict(list), defaultdict(list)
    for i, eqn in enumerate(opened.eqns):
        ours[_key(eqn)].append(i)
    for node in plan.nodes:
        theirs[_key(node.eqns[0])].append(node)
    for key, known in theirs.items():
        if any(node.within & active for node in known) and len(known) != len(ours[key]):
            raise Unfollowed
        for node, i in zip(known, ours[key], strict=False):
            if node.within & active:
                nodes[i] = _moved(node, opened.eqns[i], active)
    if any(site.bit & active for site in plan.consts.values()):
        raise Unfollowed
    if len(opened.outvars) != len(plan.results):
        raise Unfollowed
    literals = _counts(plan.literals, opened.outvars, active)
    return dataclasses.replace(plan, jaxpr=jaxpr, nodes=nodes, consts={}, literals=literals)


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


def _moved(node: RowNode, eqn: core.JaxprEqn, active: Sites) -> RowNode:
    own = [node.site, node.moves, *(site for site, _ in node.positions.values())]
    for site in (site for site in own if site and site.bit & active):
        reduces = site.kind is Kind.REDUCTION
        if reduces and shape_of(eqn.outvars[0]) != shape_of(node.eqns[0].outvars[0]):
            raise Unfollowed
        if not reduces and site.kind not in REWRITTEN:
            raise Unfollowed
        if len(shape_of(eqn.outvars[0])) != len(shape_of(node.eqns[0].outvars[0])):
            raise Unfollowed
    inner = [for_single_row(p, j, active) for p, j in zip(node.inner, bodies(eqn), strict=False)]
    literals = _counts(node.literals, eqn.invars, active)
    return dataclasses.replace(node, eqns=[eqn], inner=inner, literals=literals)
