"""A one-device function, rewritten to run on one part of the batch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from dpjax._core.errors import CannotSplit, summary_of
from dpjax._core.placement import Split
from dpjax._core.trees import PyTree, named_leaves
from dpjax._data.rows import repeat_to
from dpjax._jaxpr import primitives
from dpjax._jaxpr.control_flow import union
from dpjax._jaxpr.source_lines import failing_line, source_line
from dpjax._loss.decide import (
    VECTORISE,
    Assembly,
    Decision,
    Role,
    Setting,
    beside_own_collectives,
    code_at,
    decide,
    unfollowed,
)
from dpjax._loss.traces import Args, Function, Traces, with_rows
from dpjax._loss.types import Context, Output
from dpjax._partition.rows.analysis import RowAnalysis
from dpjax._partition.rows.counts import Count
from dpjax._partition.rows.facts import Fact, Flag, Kind, RowPlan, Site
from dpjax._partition.rows.finish import finish
from dpjax._partition.rows.lower import Choices, Lowering, Terms
from dpjax._partition.rows.parts import Part
from dpjax._partition.rows.side_by_side import Unfollowed
from dpjax._partition.rows.single_row import for_single_row


@dataclasses.dataclass(frozen=True)
class Result:
    """What is known of one array that the function returns."""

    assembly: Assembly
    fact: Fact | None = None
    """What the row analysis found. None with `global_batch=False`, for which it does not run."""
    coupled: bool = False
    rows: Split | None = None
    """Where its rows are, if that is certain. Otherwise they are taken to be its first axis."""
    entries: tuple[float, ...] = ()
    """For a mean, how many entries for each row its divisors count, without repeats."""


@dataclasses.dataclass(frozen=True)
class Rewritten:
    """The function for one part. Its methods take the function's arguments and that `Part`."""

    setting: Setting
    results: Output
    """A `Result` for each array."""
    state_changes: PyTree
    """For each leaf of the model state, whether the function may change it."""
    decision: Decision
    jaxpr: Any
    rows: int
    """The number of rows that it runs on. That is more than a part has, if JAX takes a
    shortcut at a part's own number that makes the trace unlike the others."""
    plan: RowPlan | None = None
    reported: tuple[Site, ...] = ()
    """The reductions that yield terms."""
    nonlinear: bool = False
    """Whether a backward rule must see its cotangent at the one-device scale."""
    single_row: RowPlan | None = None
    is_per_device: bool = True
    """Whether it may count padding: under `global_batch=False`, or in collectives of its own."""
    uses_positions: bool = False
    """Whether some value depends on a row's place in the global batch."""
    repeats_draws: bool = False
    """Whether it draws for each row from a key that all batches of an evaluation share."""
    holds_for: Callable[[int], bool] = lambda count: True
    """Whether it is right for another number of real rows too. Call it under the step's mesh."""

    @property
    def whole_rows(self) -> int | None:
        """The number of real rows that it was traced for, if it depends on that."""
        return self.setting.real_rows if self.decision.gathers else None

    def padded(self, args: Args, part: Part) -> tuple[Args, Part]:
        if len(part.mask) == self.rows:
            return args, part
        own, more = len(part.mask), self.rows - len(part.mask)
        params, data, ctx = with_rows(lambda x: repeat_to(x, self.rows), args)
        order = None if part.order is None else part.order + part.order // own * more
        mask, places = jnp.pad(part.mask, (0, more)), repeat_to(part.places, self.rows)
        part = part._replace(mask=mask, places=places, order=order)
        return (params, data, dataclasses.replace(ctx, mask=mask)), part

    def run(self, args: Args, part: Part) -> tuple[Output, Terms]:
        """This part's results and terms, from arguments that `padded` has returned."""
        leaves, lowering = jax.tree.leaves(args), Lowering(self.decision.choices, part)
        if self.plan and self.decision.choices.active:
            results = lowering.run(self.single_row or self.plan, leaves)
        else:
            results = core.jaxpr_as_fun(self.jaxpr)(*leaves)
        output = jax.tree.structure(self.results).unflatten(map(jnp.asarray, results))
        return output, lowering.terms

    def finish(
        self, params: PyTree, ctx: Context, totals: Mapping[int, Any], count: jax.Array
    ) -> Output:
        """The results that are computed from `totals` and the `count` of rows. Others are None."""
        results, structure = jax.tree.flatten(self.results)
        wanted = [result.assembly is Assembly.FROM_TOTALS for result in results]
        if not self.plan or not any(wanted):
            return structure.unflatten([None] * len(results))
        sites = union(x.sites for x, own in zip(self.plan.results, wanted, strict=True) if own)
        first, last = jax.tree.leaves(params), jax.tree.leaves(ctx)
        # The batch lies between them, and of the context only what has no rows is read.
        args = first + [None] * (len(self.plan.args) - len(first) - len(last)) + last
        totals = {site.number: totals[site.number] for site in self.reported}
        values = finish(self.plan, args, totals, count, sites)
        pairs = zip(values, wanted, strict=True)
        return structure.unflatten(jnp.asarray(x) if own else None for x, own in pairs)


def rewrite(fn: Function, args: Args, setting: Setting) -> Rewritten:
    """Rewrites `fn` to run on one part, whose arguments are `args`.

    Raises `CannotSplit` for a function that needs plain `jit`.
    """
    rows, traces = len(args[2].mask), Traces(fn, args)
    traces.check_mesh(rows)
    if not setting.global_batch:
        jaxpr, shapes = traces[rows]
        results = jax.tree.map(
            lambda x: Result(Assembly.PER_ROW if x.ndim else Assembly.AVERAGE_PER_DEVICE), shapes
        )
        nothing = Decision(Choices(accumulates=setting.accumulate > 1), [], [])
        return Rewritten(setting, results, _changes(traces[rows], args), nothing, jaxpr, rows)
    try:
        return _with_enough_rows(traces, args, setting)
    except CannotSplit as why:
        if traces.has_collectives(rows) or traces.has_collectives(max(rows, 2)):
            raise beside_own_collectives(why.reason) from why.__cause__
        raise


def _with_enough_rows(traces: Traces, args: Args, setting: Setting) -> Rewritten:
    """Rewrites the function, at one more row if need be.

    JAX takes shortcuts on an axis of length one, and sometimes on two axes of equal length.

    A part with such a number of rows runs with a row of padding, so that its trace is the usual.
    """
    own = max(len(args[2].mask), 2)
    try:
        return _exact(traces, own, args, setting)
    except CannotSplit:
        if traces.has_fixed_axis(own, setting.real_rows):
            with contextlib.suppress(CannotSplit):
                return _exact(traces, own + 1, args, setting)
        raise


def _exact(traces: Traces, traced_rows: int, args: Args, setting: Setting) -> Rewritten:
    rows, count = len(args[2].mask), setting.real_rows
    sizes = _sizes(traces, traced_rows, count, args[2].model_state)
    traces.find_sums_over_rows(sizes)
    shapes = traces[sizes[0]].shapes
    roles = jax.tree.leaves(_roles(shapes))
    try:
        analysis, plan = traces.analyse(sizes, setting)
    except Unfollowed as why:
        raise unfollowed(why.eqn) from None
    _check_placed_by_dpjax(plan)
    decision = decide(analysis, plan, roles, setting)
    is_per_device = traces.has_collectives(sizes[0]) or bool(analysis.summed_counts)
    if not is_per_device and any(x.has_whole_batch_axis and not x.rows for x in plan.results):
        raise CannotSplit(
            "the length of a result depends on the number of rows, and is no multiple of it",
            "Return its mean, or one value for each row.",
        )
    found = _findings(analysis, plan)

    @functools.cache
    def holds_for(other: int) -> bool:
        if decision.gathers:
            return other == sizes[-1]
        if other in sizes or analysis.has_own_gathers:
            return True
        if other == 1:
            return traces.agree_on_one_row(sizes)
        try:
            return _findings(*traces.analyse([*sizes[:2], other], setting)) == found
        except Unfollowed:
            return False
        finally:
            traces.forget(other)

    if not holds_for(count):
        raise CannotSplit("the function treats a single row in a way of its own", VECTORISE)
    own, single_row = traces[sizes[0]], None
    if rows == 1 and traces.agree_on_one_row(sizes):
        try:
            active = decision.choices.active
            single_row = for_single_row(plan, traces[1].jaxpr, active) if active else None
            own = traces[1]
        except Unfollowed:
            pass
    results = [
        Result(assembly, fact, bool(coupling), fact.rows, _entries(analysis, fact, assembly))
        for assembly, fact, coupling in zip(
            decision.assemblies, plan.results, decision.coupling, strict=True
        )
    ]
    return Rewritten(
        setting,
        jax.tree.structure(shapes).unflatten(results),
        _changes(traces[sizes[0]], args),
        decision,
        own.jaxpr,
        sizes[0] if own is traces[sizes[0]] else 1,
        plan,
        tuple(analysis.among(decision.choices.reported)),
        analysis.nonlinear,
        single_row,
        is_per_device,
        uses_positions=bool(decision.choices.global_sites & analysis.of_kind(Kind.POSITION)),
        repeats_draws=any(
            Flag.NEEDS_PER_ROW_VALUES not in x.flags
            for x in analysis.among(analysis.of_kind(Kind.NOISE))
        ),
        holds_for=holds_for,
    )


def _entries(analysis: RowAnalysis, fact: Fact, assembly: Assembly) -> tuple[float, ...]:
    counts = [
        site.count for site in analysis.among(fact.sites) if assembly is Assembly.MEAN_OVER_ROWS
    ]
    found = (abs(x.factor) ** x.power for x in counts if isinstance(x, Count))
    return tuple(sorted({float(f"{x:.5g}") for x in found}))  # The literals were rounded.


def _sizes(traces: Traces, own: int, count: int, model_state: PyTree) -> list[int]:
    """The row counts to compare: a part's, another, and last the real one unless that is one."""
    sizes = [own, count]
    # To a function that moves rows between devices, the real count means nothing.
    if traces.get(own) and (count in (1, own) or traces.moves_rows_itself(own)):
        other = 2 * own + 1 if traces.get(2 * own + 1) else 2 * own
        sizes = [own, other, count] if count == own else [own, other]
    for rows in sizes:
        if not traces.get(rows):
            error = traces.errors[rows]
            raise CannotSplit(
                f"{code_at(failing_line(error))} fails on {rows} rows under shard_map, with "
                f"{summary_of(error)}",
                "Write it for any number of rows, with len(x) in place of a fixed batch size, and "
                "leave the placing of arrays to dpjax." + _unmarked_carry(model_state, count),
            ) from error
    return sizes


def _unmarked_carry(model_state: PyTree, count: int) -> str:
    """Advice for a function that fails at some row count, if its state is as long as the batch."""
    named = named_leaves(model_state, "model_state")
    names = [name for name, x in named.items() if x.shape[:1] == (count,)]
    if not names:
        return ""
    return f" If {names[0]} has a value for each row, make it a dpjax.PerRow."


def _check_placed_by_dpjax(plan: RowPlan) -> None:
    for eqn in primitives.equations(plan.jaxpr):
        if primitives.places_arrays(eqn):
            raise CannotSplit(
                f"{code_at(source_line(eqn))} places arrays on a mesh",
                "Leave that out: dpjax splits the rows itself, and ignores calls that are spelled "
                "jax.lax.with_sharding_constraint.",
            )


def _findings(analysis: RowAnalysis, plan: RowPlan) -> Sequence[Any]:
    """All that the rewritten program depends on, beside the trace that it is made from."""
    sites = [(key, site.op, site.count, site.flags) for key, site in analysis.sites.items()]
    return sites, plan.results


def _roles(shapes: Output) -> Output:
    return Output(
        jax.tree.map(lambda _: Role.LOSS, shapes.loss),
        jax.tree.map(lambda _: Role.METRIC, shapes.weight),
        jax.tree.map(lambda _: Role.METRIC, shapes.metrics),
        jax.tree.map(lambda _: Role.STATE, shapes.model_state),
    )


def _changes(trace: Any, args: Args) -> PyTree:
    if trace.shapes.model_state is None:
        return None
    before = jax.tree.structure(args).unflatten(trace.jaxpr.jaxpr.invars)[2].model_state
    after = jax.tree.structure(trace.shapes).unflatten(trace.jaxpr.jaxpr.outvars).model_state
    return jax.tree.map(lambda old, new: old is not new, before, after)
