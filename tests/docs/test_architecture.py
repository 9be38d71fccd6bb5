"""The architecture page shows what each pass really makes of its example."""

import re

import jax
import numpy as np
import pytest
from jax.extend import core

import dpjax
from dpjax._jaxpr.primitives import Trait, equations, has
from dpjax._partition import stages
from dpjax._step import passes
from tests.jobs import ROOT
from tests.oracle import mesh_of

PAGE = (ROOT / "docs/architecture.md").read_text()


def recorded(monkeypatch, module, name):
    """The results of the calls of that function, once there have been some."""
    fn, results = getattr(module, name), []

    def record(*args):
        results.append(fn(*args))
        return results[-1]

    monkeypatch.setattr(module, name, record)
    return results


def table(rows):
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join("".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def typed(atom):
    return str(atom.val) if isinstance(atom, core.Literal) else atom.aval.str_short(True)


def line(eqn):
    return f"{typed(eqn.outvars[0])} = {eqn.primitive.name} {' '.join(map(typed, eqn.invars))}"


def placed(node, global_sites):
    fact, sites = node.results[0], [x for x in (node.site, *node.literals.values()) if x]
    placement = f"Split({fact.rows.axis})" if fact.rows else "Replicated"
    placement = "Partial(sum)" if fact.sites & ~global_sites else placement
    said = [f"{x.kind.value}: {'global' if x.bit & global_sites else 'per part'}" for x in sites]
    return node.eqns[0].primitive.name, placement, ", ".join(said)


def main_operations(eqns):
    names = [
        "total" if eqn.primitive.name == "dpjax_total" else eqn.primitive.name
        for eqn in eqns
        if has(eqn, Trait.PRODUCT | Trait.REDUCES | Trait.SELECTS | Trait.FOREIGN)
    ]
    return " ".join(names)


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the page shows the newest traces")
def test_the_walk_through_the_passes(monkeypatch):
    names = {}
    exec(re.search(r"```py\n(def loss_fn.*?)```", PAGE, re.DOTALL)[1], names)
    rewritten, lowered = (recorded(monkeypatch, passes, x) for x in ("rewrite", "trace_loss"))
    planned = recorded(monkeypatch, stages, "_plan")
    fn = dpjax.value_and_grad(names["loss_fn"], mesh=mesh_of(2), accumulate=2)
    fn(np.ones(3), np.ones((13, 3)))

    nodes, choices = rewritten[0].plan.nodes, rewritten[0].decision.choices
    traces = [("at 4 rows", "at 13 rows"), *((line(x.eqns[0]), line(x.eqns[-1])) for x in nodes)]
    places = [("operation", "placement", "site"), *(placed(x, choices.global_sites) for x in nodes)]
    loops = [("stage", "totals", "products", "kept for later")]
    for number, stage in enumerate(planned[0], 1):
        products = sum(has(eqn, Trait.PRODUCT) for eqn in stage.eqns)
        totals, kept = ([e.invars[0] for e in stage.totals], stage.keeps)
        shown = (" ".join(map(typed, atoms)) or "-" for atoms in (totals, kept))
        loops.append((str(number), next(shown), str(products), next(shown)))
    for text in (
        table(traces),
        table(places),
        main_operations(equations(lowered[0].jaxpr)),
        table(loops),
    ):
        assert f"```text\n{text}\n```" in PAGE, text
