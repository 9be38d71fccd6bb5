"""Deciding how each result of a one-device function is put together from the parts of a batch.

The analysis of the row axis says where a function combines rows. This module applies the user's
`global_batch` to that, and says what it cannot make exact.
"""

import enum
from collections.abc import Collection, Sequence
from typing import NamedTuple

from dpjax._core.trees import Path
from dpjax._jaxpr.linearity import Form
from dpjax._jaxpr.propagate import union
from dpjax._rows.analysis import RowAnalysis
from dpjax._rows.execute import Choices
from dpjax._rows.facts import NEEDS_ALL_ROWS, Fact, Flag, Kind, Plan, Site, Sites
from dpjax._rows.sources import source_line

_CHOOSE = (
    "Pass global_batch=True for the one-device result, or global_batch=False to keep this one "
    "without the warning."
)
_OWN_COLLECTIVES = (
    "global_batch=True cannot be combined with the function's own collectives {}. Write it for one "
    "device, with no collective over ctx.axis, or leave global_batch unset."
)


class Setting(NamedTuple):
    global_batch: bool | None
    parts: int
    """The micro-batches of all devices."""
    rows: int
    """Of the global batch, with its padding."""
    real_rows: int | None = None
    """If they are known to be fewer."""
    accumulate: int = 1
    differentiated: bool = False
    overwrites: bool = False
    """Whether some gradients are the next values of their leaves, and must not be scaled."""
    per_row: bool = False
    """Whether every result must have rows, as in `predict`."""
    frozen: Collection[Path] = ()
    """The parameters that are not differentiated."""

    @property
    def threads_state(self) -> bool:
        """Whether each micro-batch sees the model state that the one before it returned."""
        return self.accumulate > 1 and not self.global_batch


class Role(enum.Enum):
    LOSS = enum.auto()
    METRIC = enum.auto()
    WEIGHTED = enum.auto()
    """A weight, or what it weighs. The user has said how these combine."""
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


def decide(
    analysis: RowAnalysis, plan: Plan, roles: Sequence[Role], setting: Setting, where: str | None
) -> Decision:
    """`where` is the line on which the function failed at another row count, if it did."""
    exact, facts = bool(setting.global_batch), plan.results
    whole = analysis.of_kind(*NEEDS_ALL_ROWS) & plan.within
    backward = analysis.of_kind(Kind.BACKWARD) & plan.within
    # Whoever gathers rows by hand has taken their number in hand too.
    handled = analysis.of_kind(Kind.COUNT) if analysis.by_hand else 0
    coupling = [(x.coupling | x.sites & (-1 if x.grows else whole)) & ~handled for x in facts]
    coupled = union(coupling)
    gathers = exact and bool(coupled & whole)
    everywhere = backward
    if exact:
        everywhere |= coupled | (whole if gathers else 0)
        everywhere |= analysis.of_kind(Kind.NOISE) & plan.within if setting.parts > 1 else 0
    summed_rules = [site for site in analysis.among(backward) if site.communicates]
    # A rule on a parameter must see the cotangents of its rows and of its penalty together.
    one_graph = bool(summed_rules) and setting.accumulate == 1

    def how(fact: Fact, role: Role, coupling: Sites) -> How:
        threaded = role is Role.STATE and setting.threads_state
        if fact.batched:
            return How.ROWS
        if role is Role.WEIGHTED or not fact.sites:
            return How.AS_IS
        # Unsynchronised BatchNorm keeps the statistics that it normalises with.
        if role is Role.STATE and (not fact.sites & ~everywhere or (coupled and not exact)):
            return How.AS_IS
        inline = Flag.INLINE in fact.flags or (one_graph and role is Role.LOSS)
        total = not (inline or threaded) and (exact or not coupling)
        mean = fact.form is Form.MEAN and not fact.sites & everywhere
        if mean and not (role is Role.STATE and (total or exact)):
            return How.MEAN
        return How.TOTAL if total else How.AS_IS

    def is_shared(fact: Fact, role: Role, coupling: Sites) -> bool:
        """Whether a result that each part computes can be made to agree, by collectives."""
        plain = one_graph and role is Role.LOSS and not (coupling or Flag.INLINE in fact.flags)
        return role is not Role.WEIGHTED and (exact or plain)

    results = list(zip(facts, roles, coupling, strict=True))
    while True:  # A sum that is made global for one result is no longer a local one for another.
        hows = [how(*result) for result in results]
        as_is = [result for result, own in zip(results, hows, strict=True) if own is How.AS_IS]
        more = union([result[0].sites for result in as_is if is_shared(*result)])
        if not more & ~everywhere:
            break
        everywhere |= more

    def sites_of(chosen: How) -> Sites:
        return union([x.sites for x, own in zip(facts, hows, strict=True) if own is chosen])

    reductions = analysis.of_kind(Kind.REDUCTION)
    choices = Choices(everywhere, sites_of(How.MEAN), sites_of(How.TOTAL) & reductions)
    # These have sums over one part's rows in them that nothing completes.
    open_ = [x for x, role, _ in as_is if role in (Role.LOSS, Role.METRIC) and x.sites]
    if exact:
        _check_exact(analysis, everywhere, open_, gathers, setting)
        unfollowed = analysis.among(everywhere & analysis.of_kind(Kind.UNFOLLOWED))
        warnings = [_replicated(site, where) for site in unfollowed[:1]]
    elif coupled:
        warnings = [_coupled(analysis.among(coupled), where)]
    else:
        sums = analysis.among(union([x.sites for x in open_]) & reductions & ~everywhere)
        warnings = [_averaged(site) for site in sums[:1]]
    if summed_rules and setting.accumulate > 1:
        warnings.append(_per_micro_batch(summed_rules[0], exact))
    return Decision(choices, hows, coupling, tuple(warnings), gathers)


def _at(site: Site, where: str | None = None) -> str:
    line = where if where and site.kind is Kind.UNFOLLOWED else source_line(site.eqn)
    return f"the code at {line}" if line else "the function"


def _coupled(sites: Sequence[Site], where: str | None) -> str:
    site = min(sites, key=lambda site: site.kind is Kind.COUNT)
    if site.kind is Kind.FIXED_NOISE:
        return (
            f"{_at(site)} {site.kind.value}, such as a constant or one in model_state, so every "
            f"device draws the same noise. Draw from ctx.key or ctx.row_keys. {_CHOOSE}"
        )
    return (
        f"rows see other rows: {_at(site, where)} {site.kind.value}. There, each device and "
        f"micro-batch sees only its own rows, padding included. {_CHOOSE}"
    )


def _averaged(site: Site) -> str:
    return (
        f"{_at(site)} {site.kind.value}, and the result is combined with a value from ctx.key or "
        "from a collective. dpjax cannot complete such a sum, so each device's result counts as "
        "the mean over its rows. Write the function for one device and pass global_batch=True, or "
        "pass global_batch=False to keep this without the warning."
    )


def _replicated(site: Site, where: str | None) -> str:
    return (
        f"{_at(site, where)} {site.kind.value}. For global_batch=True, every device runs that code "
        "on the whole batch, which is exact and no faster than one device. Use vmap or scan in "
        "place of Python loops over rows, and len(x) in place of a fixed batch size."
    )


def _per_micro_batch(site: Site, exact: bool) -> str:
    message = (
        f"{_at(site)} {site.kind.value}, and with accumulate it sees one micro-batch's. Use "
        "accumulate=1, or global_batch=False to accept that."
    )
    if exact:
        raise ValueError(message)
    return message


def _check_exact(
    analysis: RowAnalysis, everywhere: Sites, open_: Sequence[Fact], gathers: bool, setting: Setting
) -> None:
    for site in analysis.among(everywhere):
        gathered = site.kind in NEEDS_ALL_ROWS
        clashes = site.bit & analysis.manual or (gathered and Flag.MANUAL in site.flags)
        if clashes or (gathers and gathered and analysis.by_hand):
            raise ValueError(_OWN_COLLECTIVES.format(f"where {_at(site)} {site.kind.value}"))
        exchanges = gathered or site.kind is Kind.REDUCTION
        if setting.accumulate > 1 and exchanges and (Flag.PARAMS in site.flags or site.in_loop):
            why = "is inside a scan or cond" if site.in_loop else "depends on the parameters"
            raise ValueError(
                f"global_batch=True cannot be exact with accumulate={setting.accumulate}: "
                f"{_at(site)} {site.kind.value}, and what it combines {why}, so it needs all "
                "micro-batches at once. Use accumulate=1, or global_batch=False to let each "
                "micro-batch see only its own rows."
            )
    if any(Flag.MANUAL in fact.flags for fact in open_):
        raise ValueError(_OWN_COLLECTIVES.format("in a result that also sums or counts rows"))
