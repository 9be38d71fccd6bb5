"""Computing the results that have no rows from the totals of their reductions."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax

from dpjax._jaxpr.atoms import open_jaxpr
from dpjax._jaxpr.control_flow import Reports, rebuild
from dpjax._jaxpr.interpret import bind
from dpjax._jaxpr.primitives import Trait, has
from dpjax._partition.rows.facts import Fact, Flag, Kind, RowNode, RowPlan, Site, Sites
from dpjax._partition.rows.lower import completed, environment


def finish(
    plan: RowPlan, args: Sequence[Any], totals: Mapping[int, Any], count: jax.Array, sites: Sites
) -> list[Any]:
    """The plan's results that come from `sites` and from `args` without rows. Others are None."""

    def known(fact: Fact) -> bool:
        return not (fact.batched or Flag.NEEDS_PER_ROW_VALUES in fact.flags or fact.sites & ~sites)

    def constant(site: Site | None, value: Any) -> Any:
        if site is None:
            return value
        return site.count.at(count) if site.count else site.whole

    def run(plan: RowPlan, args: Sequence[Any], totals: Mapping[int, Any]) -> list[Any]:
        values, read = environment(plan, args, constant)
        for node in needed(plan):
            eqn = node.eqns[0]
            results = one(node, read(eqn.invars, node.literals), totals)
            values.update(zip(eqn.outvars, results, strict=True))
        return only_known(read(open_jaxpr(plan.jaxpr).outvars, plan.literals), plan.results)

    def needed(plan: RowPlan) -> list[RowNode]:
        live, nodes = set(map(id, open_jaxpr(plan.jaxpr).outvars)), []
        for node in reversed(plan.nodes):
            pairs = zip(node.eqns[0].outvars, node.results, strict=True)
            if any(id(v) in live and known(fact) for v, fact in pairs):
                live.update(map(id, node.eqns[0].invars))
                nodes.append(node)
        return nodes[::-1]

    def only_known(values: Sequence[Any], facts: Sequence[Fact]) -> list[Any]:
        return [x if known(fact) else None for x, fact in zip(values, facts, strict=True)]

    def one(node: RowNode, operands: list[Any], totals: Mapping[int, Any]) -> list[Any]:
        eqn = node.eqns[0]
        if node.site and node.site.kind is Kind.REDUCTION:
            return [completed(node, operands, totals[node.site.number])]
        is_own_sum = node.site is not None and node.site.kind is Kind.OWN_SUM
        if is_own_sum or has(eqn, Trait.IDENTITY):
            return operands
        if not node.inner:
            return bind(eqn, operands)
        is_scan, is_cond = eqn.primitive is lax.scan_p, eqn.primitive is lax.cond_p
        if not (is_scan or is_cond):
            return run(node.inner[0], operands, totals)

        def body(i: int, operands: list[Any], totals: Any) -> tuple[list[Any], Reports]:
            return only_known(run(node.inner[i], operands, totals), node.results), {}

        inside = {number: x for number, x in totals.items() if 1 << number & node.within}
        operands = only_known(operands, node.inner[0].args) if is_scan else operands
        return rebuild(eqn, operands, body, inside)[0]

    return run(plan, args, totals)
