"""Computing the results that have no rows from the totals of their reductions."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax

from dpjax._jaxpr import primitives
from dpjax._jaxpr.interpret import bind, open_jaxpr, rescan
from dpjax._rows.execute import completed, environment
from dpjax._rows.facts import Fact, Flag, Kind, Plan, Site, Sites, Step


def finish(
    plan: Plan, args: Sequence[Any], totals: Mapping[int, Any], count: jax.Array, sites: Sites
) -> list[Any]:
    """The plan's results that come from `sites` and from `args` without rows. Others are None."""

    def known(fact: Fact) -> bool:
        return not (fact.batched or Flag.INLINE in fact.flags or fact.sites & ~sites)

    def constant(site: Site | None, value: Any) -> Any:
        if site is None:
            return value
        return site.count.at(count) if site.count else site.whole

    def run(plan: Plan, args: Sequence[Any], totals: Mapping[int, Any]) -> list[Any]:
        values, read = environment(plan, args, constant)
        for step in needed(plan):
            eqn = step.eqns[0]
            results = one(step, read(eqn.invars, step.literals), totals)
            values.update(zip(eqn.outvars, results, strict=True))
        return only_known(read(open_jaxpr(plan.jaxpr).outvars, plan.literals), plan.results)

    def needed(plan: Plan) -> list[Step]:
        live, steps = set(map(id, open_jaxpr(plan.jaxpr).outvars)), []
        for step in reversed(plan.steps):
            pairs = zip(step.eqns[0].outvars, step.results, strict=True)
            if any(id(v) in live and known(fact) for v, fact in pairs):
                live.update(map(id, step.eqns[0].invars))
                steps.append(step)
        return steps[::-1]

    def only_known(values: Sequence[Any], facts: Sequence[Fact]) -> list[Any]:
        return [x if known(fact) else None for x, fact in zip(values, facts, strict=True)]

    def one(step: Step, operands: list[Any], totals: Mapping[int, Any]) -> list[Any]:
        eqn = step.eqns[0]
        if step.site and step.site.kind is Kind.REDUCTION:
            return [completed(step, operands, totals[step.site.number])]
        is_own_sum = step.site is not None and step.site.kind is Kind.OWN_SUM
        if is_own_sum or eqn.primitive.name in primitives.IDENTITIES:
            return operands
        if not step.inner:
            return bind(eqn, operands)
        if eqn.primitive is lax.cond_p:

            def branch(plan: Plan) -> Any:
                return lambda: only_known(run(plan, operands[1:], totals), step.results)

            return lax.switch(operands[0], [branch(plan) for plan in step.inner])
        if eqn.primitive is not lax.scan_p:
            return run(step.inner[0], operands, totals)
        (body,) = step.inner
        stacked = {n: x for n, x in totals.items() if 1 << n & body.within}

        def round_(operands: list[Any], totals: Mapping[int, Any]) -> tuple[list[Any], None]:
            return only_known(run(body, operands, totals), step.results), None

        return rescan(eqn, only_known(operands, body.args), round_, stacked)[0]

    return run(plan, args, totals)
