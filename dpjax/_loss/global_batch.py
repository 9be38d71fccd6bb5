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
from dpjax._jaxpr.linearity import Form
from dpjax._jaxpr.propagate import union
from dpjax._jaxpr.work import multiplications
from dpjax._rows.analysis import RowAnalysis
from dpjax._rows.execute import Choices
from dpjax._rows.facts import NEEDS_ALL_ROWS, REWRITTEN, Fact, Flag, Kind, Plan, Site, Sites
from dpjax._rows.sources import source_line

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
    """The micro-batches of all devices."""
    real_rows: int
    """Of the global batch, and at least one."""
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


class How(enum.Enum):
    ROWS = enum.auto()
    """Each part has its own rows of it."""
    MEAN = enum.auto()
    """Each part computes it on its real rows, and their average is exact."""
    TOTAL = enum.auto()
    """It is computed from the totals of its reductions, once all parts have run."""
    AS_IS = enum.auto()
    """Each part computes it, and they are averaged. That is exact if they all agree."""


class Decision(NamedTuple):
    choices: Choices
    hows: list[How]
    coupling: list[Sites]
    """Of each result."""
    warnings: tuple[str, ...] = ()
    gathers: bool = False
    """Whether some operation runs on all real rows, whose number must then be known to trace it."""


def decide(analysis: RowAnalysis, plan: Plan, roles: Sequence[Role], setting: Setting) -> Decision:
    facts = plan.results
    whole = analysis.of_kind(*NEEDS_ALL_ROWS) & plan.within
    backward = analysis.of_kind(Kind.BACKWARD) & plan.within
    # Whoever gathers rows by hand has taken their number in hand too, but for that of a mean.
    handled = analysis.of_kind(Kind.COUNT) & ~analysis.with_sums if analysis.by_hand else 0
    coupling = [(x.coupling | x.sites & (-1 if x.grows else whole)) & ~handled for x in facts]
    gathers = bool(union(coupling) & whole)
    everywhere = backward | union(coupling) | (whole if gathers else 0)
    everywhere |= analysis.of_kind(*REWRITTEN) & plan.within
    summed_rules = [site for site in analysis.among(backward) if site.communicates]

    def how(fact: Fact, role: Role) -> How:
        if fact.batched:
            return How.ROWS
        if not fact.sites or (role is Role.STATE and not fact.sites & ~everywhere):
            return How.AS_IS
        if fact.form is Form.MEAN and role is not Role.STATE and not fact.sites & everywhere:
            return How.MEAN
        # A rule on a parameter must see the cotangents of its rows and of its penalty together.
        is_inline = Flag.INLINE in fact.flags or (summed_rules and role is Role.LOSS)
        return How.AS_IS if is_inline else How.TOTAL

    def sites_of(chosen: How) -> Sites:
        return union([x.sites for x, own in zip(facts, hows, strict=True) if own is chosen])

    while True:  # A sum that is made global for one result is no longer a local one for another.
        hows = list(map(how, facts, roles))
        if not sites_of(How.AS_IS) & ~everywhere:
            break
        everywhere |= sites_of(How.AS_IS)

    active = analysis.among(everywhere)
    as_is = (
        x
        for x, own, role in zip(facts, hows, roles, strict=True)
        if own is How.AS_IS and role is not Role.STATE
    )
    _check_own_collectives(analysis, active, [x for x in as_is if x.sites], setting)
    _check_split(active, plan, setting)
    if setting.accumulate > 1:
        _check_accumulation(active, setting)
    kernels = [site for site in active if site.kind is Kind.KERNEL and site.communicates]
    warnings = tuple(
        f"{_what(site)}, so every device runs it on the whole batch. That is exact, and slow if "
        f"it is a large part of the step. {DECLARE}"
        for site in kernels[: setting.parts > 1]
    )
    reported = sites_of(How.TOTAL) & analysis.of_kind(Kind.REDUCTION)
    choices = Choices(everywhere, sites_of(How.MEAN), reported, not setting.differentiated)
    return Decision(choices, hows, coupling, warnings, gathers)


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
        is_manual = analysis.by_hand or Flag.MANUAL in site.flags
        if site.bit & analysis.manual or (site.kind in NEEDS_ALL_ROWS and is_manual):
            raise beside_own_collectives(_what(site))
    if any(Flag.MANUAL in fact.flags for fact in with_sums):
        raise beside_own_collectives("a result of theirs is combined with another sum over rows")


def _check_split(active: Sequence[Site], plan: Plan, setting: Setting) -> None:
    for site in active:
        if site.kind is Kind.UNFOLLOWED:
            raise unfollowed(site.eqn)
        if site.kind is Kind.UNKNOWN:
            raise CannotSplit(_what(site), DECLARE)
    repeated = sum(site.repeats for site in active)
    if repeated and setting.parts > 1:
        total = sum(multiplications(step.eqns[-1]) for step in plan.steps)
        if repeated > _MOST_REPEATED * total:
            site = max(active, key=lambda site: site.repeats)
            raise CannotSplit(f"{_what(site)}, and holds much of the model", DECLARE)


def _check_accumulation(active: Sequence[Site], setting: Setting) -> None:
    """Parts can exchange only what they compute from the data, before the loop over them."""
    for site in (site for site in active if site.communicates):
        if site.kind is Kind.BACKWARD:
            why = ""
        elif site.in_loop:
            why = " inside a loop or a cond"
        elif Flag.PARAMS in site.flags:
            why = ", on values that depend on the parameters"
        else:
            continue
        raise Refusal(
            f"the result cannot be exact with accumulate={setting.accumulate}: {_what(site)}{why}, "
            f"so it needs all micro-batches at once. Use accumulate=1, or pass {PER_PART}."
            + f" {DECLARE}"
            * (site.kind in (Kind.KERNEL, Kind.MIXING))
        )
