"""What the analysis of the batch axis knows about each value, and the plan that it leaves.

A `Fact` describes one value of a trace. A `Site` is a place where running on a part of the rows is
not the same as running on all. A `RowNode` is one equation with its facts and sites, and a
`RowPlan` is the nodes of a jaxpr.
"""

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from dpjax._core.placement import Split
from dpjax._jaxpr.linearity import Form
from dpjax._partition.rows.counts import Count, ShapeCount

Sites = int
"""A set of `Site`s, as the union of their bits."""


class Flag(enum.Flag):
    NONE = 0
    GRAD = enum.auto()
    """The value has a gradient with respect to ordinary parameters."""
    OVERWRITE = enum.auto()
    """It has a gradient with respect to parameters that are replaced by theirs, as in FP8."""
    DIRECT = enum.auto()
    """It has a gradient that passes through no row, as a weight penalty does."""
    MASK = enum.auto()
    """It depends on `ctx.mask`."""
    NEEDS_PER_ROW_VALUES = enum.auto()
    """It has no rows, and yet cannot be computed from the totals after the last micro-batch."""
    FROM_OWN_COLLECTIVE = enum.auto()
    """It has no rows, and derives from the user's own collective."""
    PER_PART = enum.auto()
    """It has no rows, and a library lets it differ between parts to steer their loops."""
    UNMASKED = enum.auto()
    """It derives from a sum over rows in which the mask had no part."""
    PADDING = enum.auto()
    """It derives from an `UNMASKED` sum that went into the user's own collective."""
    ROWLESS = DIRECT | NEEDS_PER_ROW_VALUES | FROM_OWN_COLLECTIVE | PER_PART | UNMASKED
    ANY_GRADIENT = GRAD | OVERWRITE | DIRECT


class Fact(NamedTuple):
    """What is known of one value of a trace.

    A value is split if it has `rows`, a partial result if it has `sites`, or else replicated.
    """

    rows: Split | None = None
    """Its batch axis, of which each part has its own rows."""
    has_whole_batch_axis: bool = False
    """Whether an axis that is not split grows with the batch, as in a matrix of similarities."""
    flags: Flag = Flag.NONE
    sites: Sites = 0
    """The sites that it is computed from, with no per-row value in between."""
    coupling: Sites = 0
    """The sites through which rows have seen other rows, on the way to it."""
    form: Form = Form.CONSTANT
    """How it depends on the sums among `sites`, and on the number of rows."""
    own_positions: tuple[int, ...] = ()
    """The entries of its last axis that hold each row's own position, as `arange(len(x))` does."""

    @property
    def batched(self) -> bool:
        return self.rows is not None or self.has_whole_batch_axis


def merged(
    facts: Iterable[Fact], rows: Split | None = None, has_whole_batch_axis: bool = False
) -> Fact:
    """The fact of a value that is computed from all of `facts`."""
    flags, sites, coupling = Flag.NONE, 0, 0
    for fact in facts:
        flags, sites, coupling = flags | fact.flags, sites | fact.sites, coupling | fact.coupling
    if rows:
        return Fact(rows, has_whole_batch_axis, flags & ~Flag.ROWLESS, 0, coupling | sites)
    return Fact(None, has_whole_batch_axis, flags, sites, coupling)


def has_whole_batch_axis(facts: Iterable[Fact]) -> bool:
    return any(fact.has_whole_batch_axis for fact in facts)


class Kind(enum.Enum):
    """The kinds of site. Each value completes a message that starts "the code at line 12"."""

    REDUCTION = "combines rows"
    COUNT = "uses the number of rows"
    CONSTANT = "has a constant that changes with the number of rows, or from trace to trace"
    POSITION = "uses the positions of rows"
    NOISE = "draws numbers for each row"
    OWN_SUM = "sums over devices what is a sum over rows already"
    CHECK = "raises an error for some rows"
    MIXING = "mixes rows"
    KERNEL = "calls a kernel or a callback that is not known to treat each row by itself"
    UNKNOWN = "uses another library's own operation, which dpjax does not know"
    UNFOLLOWED = "changes its course with the number of rows, or uses a jax.Ref"
    BACKWARD = "has a backward rule that needs the whole batch's cotangent"


NEEDS_ALL_ROWS = (Kind.CONSTANT, Kind.MIXING, Kind.KERNEL, Kind.UNKNOWN, Kind.UNFOLLOWED)
"""The kinds of site that run as on one device, on gathered operands."""
REWRITTEN = (Kind.NOISE, Kind.OWN_SUM, Kind.CHECK)
"""The kinds of site that are rewritten wherever they stand. No row sees another through them."""


@dataclasses.dataclass(eq=False)
class Site:
    """A place where running on a part of the rows is not the same as running on all."""

    number: int
    kind: Kind
    eqn: core.JaxprEqn | None
    """The equation whose source line messages name."""
    in_loop: bool = False
    """Whether the site is inside a loop or a cond."""
    flags: Flag = Flag.NONE
    """The flags of the values that it reduces or gathers."""
    op: str = "sum"
    count: Count | ShapeCount | None = None
    whole: Any = None
    """For a constant, its value in the trace of the whole batch."""
    communicates: bool = False
    """Whether it needs sums or rows from other parts."""
    repeats: int = 0
    """The multiplications that every device does, if it runs on all rows."""
    returns_rows: bool = False
    """Whether its total has an entry for every row, as a similarity matrix's column sums do."""
    only_resizes: bool = False
    """Whether its operands are in place, and only an axis beside the rows has to be whole."""

    @property
    def bit(self) -> Sites:
        return 1 << self.number


class Backward(NamedTuple):
    """A custom derivative's rule, from (operands, cotangents) to the operands' cotangents."""

    plan: "RowPlan"
    operands: list[int]
    """The numbers of the operands that have a cotangent."""
    results: list[int]
    seeds: dict[int, Site]
    """For each result without rows, the sum over parts that would complete its cotangent."""
    global_sites: Sites
    """The sites of `plan` that are computed over all parts."""
    complete: list[bool]
    """For each of `operands`, whether every part then has its whole cotangent."""


@dataclasses.dataclass(eq=False)
class RowNode:
    """An equation, and what it takes to run it on a part of the rows."""

    eqns: Sequence[core.JaxprEqn]
    """The equation in each trace. The first trace is a part's, and the last the whole batch's."""
    args: list[Fact]
    results: list[Fact] = dataclasses.field(default_factory=list)
    site: Site | None = None
    literals: dict[int, Site] = dataclasses.field(default_factory=dict)
    """The sites of the literal operands that differ between traces, by the operand's number."""
    positions: dict[int, tuple[Site, Fact]] = dataclasses.field(default_factory=dict)
    """The operands whose own positions must become positions in the whole batch."""
    operand_splits: list[Split | None] = dataclasses.field(default_factory=list)
    """How each operand must be split. None is replicated."""
    moves: Site | None = None
    """The site that reshards the operands.

    It is set if one is not split as `layouts` says yet, or has a whole batch axis.
    """
    inner: list["RowPlan"] = dataclasses.field(default_factory=list)
    """The plans of its bodies, if it can be rebuilt around them."""
    backward: Backward | None = None
    within: Sites = 0
    """All its sites, with those of `inner`."""


@dataclasses.dataclass(eq=False)
class RowPlan:
    jaxpr: Any
    args: list[Fact]
    nodes: list[RowNode]
    results: list[Fact]
    consts: dict[int, Site]
    """The sites of the jaxpr's constants that differ between traces."""
    literals: dict[int, Site]
    """The sites of the literals among its results that differ between traces."""
    within: Sites
