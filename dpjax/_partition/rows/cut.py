"""Cutting a function where its values stop belonging to single rows.

The *head* treats each row by itself, so it runs on any part of a dataset. It yields the per-row
values that the rest reads, which are *kept*, and the terms of plain reductions over rows. The
*tail* is the rest of the whole dataset's trace, and runs once, on the kept values and the totals.

A value is in the head only if the traces of a part and of the dataset compute it alike. So what
depends on the number of rows, on their positions or on a draw for all of them is in the tail. At
worst the head is empty, and the inputs are kept.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from dpjax._core.dtypes import is_key
from dpjax._core.placement import Split
from dpjax._jaxpr import primitives
from dpjax._jaxpr.atoms import atoms_of, is_ref, variables
from dpjax._jaxpr.interpret import bind, interpret
from dpjax._jaxpr.primitives import Trait, has
from dpjax._jaxpr.programs import Program, flattened, in_common, needed
from dpjax._partition.rows.analysis import RowAnalysis
from dpjax._partition.rows.facts import Fact, Kind, RowNode, RowPlan, Site
from dpjax._partition.rows.lower import Choices, Lowering, completed
from dpjax._partition.rows.parts import Part, Term, blocks_of
from dpjax._partition.rows.rowwise import is_opaque_call
from dpjax._runtime.compat import has_side_effects


@dataclasses.dataclass(frozen=True)
class Cut:
    head: RowPlan
    """The head's plan. Its results are the kept values."""
    choices: Choices
    tail: Program
    """The tail's equations.

    Its inputs are the function's arguments without rows, and then the kept values.
    """
    reductions: dict[Any, RowNode]
    """The head's nodes that yield terms, by their result in the tail."""
    place: list[int]
    """The numbers of the kept values and of the terms, among all variables of the part's trace."""

    @property
    def sites(self) -> list[Site]:
        return [node.site for node in self.reductions.values() if node.site]

    def run_head(self, args: Sequence[Any], part: Part) -> tuple[list[jax.Array], list[Term]]:
        """The kept values, with their rows along the first axis, and the terms."""
        lowering = Lowering(self.choices, part)
        pairs = zip(lowering.run(self.head, args), self._splits, strict=True)
        kept = [_rows_first(x, rows, len(part.mask)) for x, rows in pairs]
        return kept, [lowering.terms[site.number] for site in self.sites]

    def run_tail(
        self, args: Sequence[Any], kept: Sequence[Any], totals: Sequence[Any]
    ) -> list[Any]:
        """The function's results, from its `args` that have no rows."""
        known = dict(zip(self.reductions, totals, strict=True))

        def rule(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
            if eqn.outvars and (result := eqn.outvars[0]) in known:
                return [completed(self.reductions[result], operands, known[result])]
            return bind(eqn, operands)

        return interpret(self.tail, [*args, *map(_as_traced, kept, self._splits, self._kept)], rule)

    def kept_types(self, count: int) -> list[jax.ShapeDtypeStruct]:
        """The types of what `run_tail` takes, where the dataset has `count` rows."""
        return [
            jax.eval_shape(functools.partial(_rows_first, rows=rows, count=count), aval)
            for aval, rows in zip(self._kept, self._splits, strict=True)
        ]

    @property
    def _kept(self) -> list[Any]:
        return [v.aval for v in self.tail.invars[len(self.tail.invars) - len(self._splits) :]]

    @property
    def _splits(self) -> list[Split]:
        return [fact.rows for fact in self.head.results if fact.rows]


def cut(jaxprs: Sequence[Any], sizes: Sequence[int], args: Sequence[Fact]) -> Cut:
    """The cut of traces at `sizes`: first a part's, last the dataset's. One alone has no head."""
    programs = [flattened(jaxpr, _is_inlined) for jaxpr in jaxprs]
    own, whole = programs[0], programs[-1]
    analysis = RowAnalysis(sizes, has_own_gathers=False)
    plan = analysis.plan(in_common(programs, lambda x: len(sizes) > 1 and _can_split(x)), args)

    # For each variable of the dataset's trace that the head can give, the part's and its fact.
    per_row = {
        theirs: (ours, fact)
        for ours, theirs, fact in zip(own.invars, whole.invars, args, strict=True)
        if fact.rows
    }
    reductions = {}
    for node in _without_draws(plan.nodes, analysis):
        results = zip(node.eqns[0].outvars, node.eqns[-1].outvars, node.results, strict=True)
        for ours, theirs, fact in results:
            if fact.coupling or fact.has_whole_batch_axis or fact.own_positions:
                continue
            if fact.rows and fact.rows.inner and not fact.sites:
                per_row[theirs] = ours, fact
            elif _is_plain_reduction(node, fact):
                reductions[theirs] = node

    def from_total(eqn: core.JaxprEqn) -> core.JaxprEqn:
        if not any(v in reductions for v in eqn.outvars):
            return eqn
        return eqn.replace(invars=eqn.invars[:1] if has(eqn, Trait.SCATTERS) else [])

    def must_run(eqn: core.JaxprEqn) -> bool:
        return has_side_effects(eqn) and not any(v in per_row for v in eqn.outvars)

    eqns, read = needed(list(map(from_total, whole.eqns)), whole.outvars, per_row, must_run)
    # In the order of the dataset's trace, so that parts of all sizes agree on it.
    order = [v for v in _defined(whole) if v in read]
    kept = [v for v in order if v in per_row]
    reductions = {v: reductions[v] for v in order if v in reductions}
    shared = [v for v, fact in zip(whole.invars, args, strict=True) if not fact.rows]
    nodes = list(reductions.values())
    reported = sum(node.site.bit for node in nodes if node.site)
    numbers = {v: i for i, v in enumerate(_defined(own))}
    yielded = [per_row[v][0] for v in kept] + [node.eqns[0].outvars[0] for node in nodes]
    return Cut(
        _head(plan, yielded, [per_row[v][1] for v in kept]),
        Choices(analysis.of_kind(Kind.CHECK), reported=reported, estimates=True),
        Program([*shared, *kept], eqns, whole.outvars),
        reductions,
        [numbers[v] for v in yielded],
    )


def _defined(program: Program) -> list[Any]:
    return [*program.invars, *(v for eqn in program.eqns for v in eqn.outvars)]


def _head(plan: RowPlan, yielded: Sequence[Any], kept: list[Fact]) -> RowPlan:
    """The nodes that compute `yielded`, which starts with the values that `kept` describes."""
    eqns, _ = needed(plan.jaxpr.eqns, yielded)
    live = set(map(id, eqns))
    return dataclasses.replace(
        plan,
        jaxpr=Program(plan.jaxpr.invars, eqns, yielded[: len(kept)]),
        nodes=[node for node in plan.nodes if id(node.eqns[0]) in live],
        results=kept,
    )


def _is_inlined(eqn: core.JaxprEqn) -> bool:
    return primitives.is_identity(eqn) or (
        primitives.is_plain_call(eqn) and not is_opaque_call(eqn)
    )


def _can_split(eqn: core.JaxprEqn) -> bool:
    """Whether the equation can be part of a head, which runs under `shard_map`."""
    if any(map(is_ref, atoms_of(eqn))):
        return False
    if any(map(primitives.places_arrays, primitives.with_nested(eqn))):
        return False
    return is_opaque_call(eqn) or not any(primitives.foreign_primitives(eqn))


def _without_draws(nodes: Sequence[RowNode], analysis: RowAnalysis) -> list[RowNode]:
    """The nodes that neither draw for each row nor depend on such a draw.

    A draw for each row depends on the row's place in the dataset, which no fact records.
    """
    draws, drawn, others = analysis.of_kind(Kind.NOISE), set[Any](), []
    for node in nodes:
        if node.within & draws or drawn.intersection(variables(node.eqns[0].invars)):
            drawn.update(node.eqns[0].outvars)
        else:
            others.append(node)
    return others


def _is_plain_reduction(node: RowNode, result: Fact) -> bool:
    site = node.site
    return bool(site and site.kind is Kind.REDUCTION and result.sites == site.bit)


def _rows_first(x: jax.Array, rows: Split, count: int) -> jax.Array:
    x = jax.random.key_data(x) if is_key(x) else x  # The host cannot hold keys.
    return jnp.moveaxis(blocks_of(x, rows, count), rows.axis + 1, 0)


def _as_traced(x: jax.Array, rows: Split, aval: Any) -> jax.Array:
    """The inverse of `_rows_first`."""
    x = jnp.moveaxis(x, 0, rows.axis + 1)
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        x = jax.random.wrap_key_data(x, impl=jax.random.key_impl(jnp.zeros((), aval.dtype)))
    return x.reshape(aval.shape)
