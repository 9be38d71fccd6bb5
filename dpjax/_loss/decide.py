"""Deciding how each result of a one-device function is put together from the parts of a batch.

The analysis of the row axis says where a function combines rows. This module chooses what happens
at each of those sites. It refuses what cannot be exact, and leaves to plain `jit` what it cannot
split.
"""

import enum
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax.extend import core

from dpjax._core.errors import CannotSplit, Refusal
from dpjax._core.trees import Path
from dpjax._jaxpr.control_flow import union
from dpjax._jaxpr.linearity import Form
from dpjax._jaxpr.source_lines import source_line
from dpjax._jaxpr.work import multiplications
from dpjax._partition.rows.analysis import RowAnalysis
from dpjax._partition.rows.facts import (
    NEEDS_ALL_ROWS,
    REWRITTEN,
    Fact,
    Flag,
    Kind,
    RowPlan,
    Site,
    Sites,
)
from dpjax._partition.rows.lower import Choices

_MOST_REPEATED = 0.1
"""The share of a function's multiplications that every device may repeat on the whole batch."""
DECLARE = "If that code treats each row by itself, wrap it in dpjax.rowwise."
VECTORISE = (
    "Use vmap or scan in place of Python loops over rows, len(x) in place of a fixed batch size, "
    "and jnp.where in place of a branch on len(x)."
)
PER_PART = (
    "global_batch=False, which makes each device's and micro-batch's rows a batch of their own"
)


class Setting(NamedTuple):
    global_batch: bool
    parts: int
    """The number of micro-batches on all devices together."""
    real_rows: int
    """The number of real rows in the global batch, and at least one."""
    accumulate: int = 1
    differentiated: bool = False
    overwrites: bool = False
    """Whether some gradients are the next values of their leaves, and must not be scaled."""
    frozen: Collection[Path] = ()
    """The parameters that are not differentiated."""

    @property
    def threads_state(self) -> bool:
        """Whether each micro-batch sees the model state that the one before it returned."""
        return self.accumulate > 1 and not self.global_batch


class Role(enum.Enum):
    LOSS = enum.auto()
    METRIC = enum.auto()
    STATE = enum.auto()


class Assembly(enum.Enum):
    """How one result of the function is put together from the parts."""

    PER_ROW = enum.auto()
    """Each part has its own rows of it."""
    MEAN_OVER_ROWS = enum.auto()
    """Each part computes it on its real rows, and their average is exact."""
    FROM_TOTALS = enum.auto()
    """It is computed from the totals of its reductions, once all parts have run."""
    AVERAGE_PER_DEVICE = enum.auto()
    """Each part computes it, and they are averaged. That is exact if they all agree."""


class Decision(NamedTuple):
    choices: Choices
    assemblies: list[Assembly]
    coupling: list[Sites]
    """For each result, the sites through which rows see other rows."""
    warnings: tuple[str, ...] = ()
    gathers: bool = False
    """Whether some operation runs on all real rows, whose number must then be known to trace it."""
    exchange: Site | None = None
    """A site at which parts exchange values, to name if accumulation is refused."""


def decide(
    analysis: RowAnalysis, plan: RowPlan, roles: Sequence[Role], setting: Setting
) -> Decision:
    facts = plan.results
    whole = analysis.of_kind(*NEEDS_ALL_ROWS) & plan.within
    backward = analysis.of_kind(Kind.BACKWARD) & plan.within
    # Whoever gathers rows by hand has taken their number in hand too, but for that of a mean.
    handled = analysis.of_kind(Kind.COUNT) & ~analysis.with_sums if analysis.has_own_gathers else 0

    def coupling_of(fact: Fact) -> Sites:
        """The sites through which rows see other rows, on the way to a result.

        A result that is as long as the batch, or has gathered it, needs its sites complete.
        """
        needed = fact.sites if fact.has_whole_batch_axis else fact.sites & whole
        return (fact.coupling | needed) & ~handled

    coupling = list(map(coupling_of, facts))
    gathers = bool(union(coupling) & whole)
    global_sites = (
        backward | union(coupling) | (analysis.with_whole_shapes() & plan.within if gathers else 0)
    )
    global_sites |= analysis.of_kind(*REWRITTEN) & plan.within
    summed_rules = [site for site in analysis.among(backward) if site.communicates]

    def assembly_of(fact: Fact, role: Role) -> Assembly:
        if fact.batched:
            return Assembly.PER_ROW
        if not fact.sites or (role is Role.STATE and not fact.sites & ~global_sites):
            return Assembly.AVERAGE_PER_DEVICE
        if fact.form is Form.MEAN and role is not Role.STATE and not fact.sites & global_sites:
            return Assembly.MEAN_OVER_ROWS
        # A rule on a parameter must see the cotangents of its rows and of its penalty together.
        is_inline = Flag.NEEDS_PER_ROW_VALUES in fact.flags or (summed_rules and role is Role.LOSS)
        return Assembly.AVERAGE_PER_DEVICE if is_inline else Assembly.FROM_TOTALS

    def sites_of(chosen: Assembly) -> Sites:
        return union([x.sites for x, own in zip(facts, assemblies, strict=True) if own is chosen])

    while True:  # A sum that is made global for one result is no longer a local one for another.
        assemblies = list(map(assembly_of, facts, roles))
        if not sites_of(Assembly.AVERAGE_PER_DEVICE) & ~global_sites:
            break
        global_sites |= sites_of(Assembly.AVERAGE_PER_DEVICE)

    active = analysis.among(global_sites)
    averaged = (
        x
        for x, own, role in zip(facts, assemblies, roles, strict=True)
        if own is Assembly.AVERAGE_PER_DEVICE and role is not Role.STATE
    )
    _check_own_collectives(analysis, active, [x for x in averaged if x.sites], setting)
    _check_split(active, plan, setting)
    kernels = [site for site in active if site.kind is Kind.KERNEL and site.communicates]
    warnings = tuple(
        f"{_what(site)}, so every device runs it on the whole batch. That is exact, and slow if "
        f"it is a large part of the step. {DECLARE}"
        for site in kernels[:1]
        if setting.parts > 1
    )
    reported = sites_of(Assembly.FROM_TOTALS) & analysis.of_kind(Kind.REDUCTION)
    choices = Choices(
        global_sites,
        sites_of(Assembly.MEAN_OVER_ROWS),
        reported,
        not setting.differentiated,
        setting.accumulate > 1,
    )
    exchanges = (site for site in active if site.communicates)
    exchange = max(
        exchanges, key=lambda site: (site.in_loop, Flag.GRAD in site.flags), default=None
    )
    return Decision(choices, assemblies, coupling, warnings, gathers, exchange)


def code_at(line: str | None) -> str:
    return f"the code at {line}" if line else "the function"


def _what(site: Site) -> str:
    return f"{code_at(source_line(site.eqn))} {site.kind.value}"


def unfollowed(eqn: core.JaxprEqn | None) -> CannotSplit:
    return CannotSplit(f"{code_at(source_line(eqn))} {Kind.UNFOLLOWED.value}", VECTORISE)


def beside_own_collectives(what: str) -> Refusal:
    return Refusal(
        f"dpjax cannot give the one-device result beside the function's own collectives: {what}. "
        f"Write it for one device, with no collective over ctx.axis, or pass {PER_PART}."
    )


def _check_own_collectives(
    analysis: RowAnalysis, active: Sequence[Site], with_sums: Sequence[Fact], setting: Setting
) -> None:
    if analysis.exchange and setting.accumulate > 1:
        raise Refusal(
            f"with accumulate={setting.accumulate}, the collective in "
            f"{code_at(source_line(analysis.exchange))} would see one micro-batch of each device "
            f"at a time, which is not the one-device result. Use accumulate=1, or pass {PER_PART}."
        )
    for site in active:
        is_manual = analysis.has_own_gathers or Flag.FROM_OWN_COLLECTIVE in site.flags
        if site.bit & analysis.manual or (site.kind in NEEDS_ALL_ROWS and is_manual):
            raise beside_own_collectives(_what(site))
    if any(Flag.FROM_OWN_COLLECTIVE in fact.flags for fact in with_sums):
        raise beside_own_collectives("a result of theirs is combined with another sum over rows")


def _check_split(active: Sequence[Site], plan: RowPlan, setting: Setting) -> None:
    for site in active:
        if site.kind is Kind.UNFOLLOWED:
            raise unfollowed(site.eqn)
        if site.kind is Kind.UNKNOWN:
            raise CannotSplit(_what(site), DECLARE)
    repeated = sum(site.repeats for site in active)
    if repeated and setting.parts > 1:
        total = sum(multiplications(node.eqns[-1]) for node in plan.nodes)
        if repeated > _MOST_REPEATED * total:
            site = max(active, key=lambda site: site.repeats)
            raise CannotSplit(f"{_what(site)}, and holds much of the model", DECLARE)


def cannot_accumulate(decision: Decision, why: Exception, accumulate: int) -> Refusal:
    """The error for a function that cannot be accumulated exactly.

    `why` is the end of a sentence about the exchange between parts.
    """
    site = decision.exchange
    advice = f" {DECLARE}" if site and site.kind in (Kind.KERNEL, Kind.MIXING) else ""
    return Refusal(
        f"the result cannot be exact with accumulate={accumulate}: "
        f"{_what(site) if site else 'the function combines rows'}. Micro-batches need each "
        f"other's values {why}. Use accumulate=1, or pass {PER_PART}.{advice}"
    )
