"""What the analysis of the row axis knows about each value, and the plan that it leaves.

A `Fact` describes one value of a trace. A `Site` is a place where a part of the rows is not as good
as all of them. A `Step` is one equation with its facts and sites, and a `Plan` is a jaxpr's steps.
"""

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from dpjax._jaxpr.linearity import Form
from dpjax._rows.rules.counts import Count, ShapeCount

Sites = int
"""A set of `Site`s, as the union of their bits."""


class RowAxis(NamedTuple):
    """The axis that holds the rows. After a reshape it is (outer, rows, inner), flattened."""

    axis: int
    inner: int | None = 1
    """None if any reading is as good as another: along this axis it is constant."""


class Flag(enum.Flag):
    NONE = 0
    PARAMS = enum.auto()
    """It depends on the parameters."""
    GRAD = enum.auto()
    """It has a gradient with respect to ordinary parameters."""
    OVERWRITE = enum.auto()
    """It has one with respect to parameters that are overwritten by theirs, as in Flax's FP8."""
    DIRECT = enum.auto()
    """It has a gradient that passes through no row, as a weight penalty does."""
    MASK = enum.auto()
    INLINE = enum.auto()
    """It has no rows, and yet cannot be computed from the totals after the last micro-batch."""
    MANUAL = enum.auto()
    """It has no rows, and derives from the user's own collective."""
    UNMASKED = enum.auto()
    """It derives from a sum over rows in which the mask had no part."""
    PADDING = enum.auto()
    """Such a sum went into the user's own collective."""
    ROWLESS = DIRECT | INLINE | MANUAL | UNMASKED
    ANY_GRADIENT = GRAD | OVERWRITE | DIRECT


class Fact(NamedTuple):
    rows: RowAxis | None = None
    grows: bool = False
    """Whether another axis grows with the batch too, as in a matrix of similarities."""
    flags: Flag = Flag.NONE
    sites: Sites = 0
    """Those that it is computed from with no per-row value in between."""
    coupling: Sites = 0
    """Those through which rows have seen other rows on the way to it."""
    form: Form = Form.CONSTANT
    own_index: tuple[int, ...] = ()
    """The entries of its last axis that hold each row's own position, as `arange(len(x))` does."""

    @property
    def batched(self) -> bool:
        return self.rows is not None or self.grows


def merged(facts: Iterable[Fact], rows: RowAxis | None = None, grows: bool = False) -> Fact:
    """Of a value that is computed from all of `facts`."""
    flags, sites, coupling = Flag.NONE, 0, 0
    for fact in facts:
        flags, sites, coupling = flags | fact.flags, sites | fact.sites, coupling | fact.coupling
    if rows:
        return Fact(rows, grows, flags & ~Flag.ROWLESS, 0, coupling | sites)
    return Fact(None, grows, flags, sites, coupling)


class Kind(enum.Enum):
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
"""These run as on one device, on gathered operands."""
REWRITTEN = (Kind.NOISE, Kind.OWN_SUM, Kind.CHECK)
"""These are rewritten wherever they stand, and no row sees another through them."""


@dataclasses.dataclass(eq=False)
class Site:
    """A place where running on a part of the rows is not the same as running on all."""

    number: int
    kind: Kind
    eqn: core.JaxprEqn | None
    """For its source line."""
    in_loop: bool = False
    """Whether it is inside a `scan` or a `cond`."""
    flags: Flag = Flag.NONE
    """Of what it reduces or gathers."""
    op: str = "sum"
    count: Count | ShapeCount | None = None
    whole: Any = None
    """Of a constant: its value in the trace of the whole batch."""
    communicates: bool = False
    """Whether it needs sums or rows from other parts."""
    repeats: int = 0
    """The multiplications that every device does, if it runs on all rows."""
    only_resizes: bool = False
    """Whether its operands are in place, and only an axis beside the rows has to be whole."""

    @property
    def bit(self) -> Sites:
        return 1 << self.number


class Backward(NamedTuple):
    """A custom derivative's rule, from (operands, cotangents) to the operands' cotangents."""

    plan: "Plan"
    operands: list[int]
    """Those that have a cotangent."""
    results: list[int]
    seeds: dict[int, Site]
    """For each result without rows, the sum over devices that would complete its cotangent."""
    everywhere: Sites
    """The sites of `plan` that are computed over all devices."""
    complete: list[bool]
    """For each of `operands`, whether every device then has its whole cotangent."""


@dataclasses.dataclass(eq=False)
class Step:
    """An equation, and what it takes to run it on a part of the rows."""

    eqns: Sequence[core.JaxprEqn]
    """As in each trace. The first is of one device's rows, and the last of the whole batch."""
    args: list[Fact]
    results: list[Fact] = dataclasses.field(default_factory=list)
    site: Site | None = None
    literals: dict[int, Site] = dataclasses.field(default_factory=dict)
    positions: dict[int, tuple[Site, Fact]] = dataclasses.field(default_factory=dict)
    """The operands whose own positions must become positions in the whole batch."""
    layouts: list[RowAxis | None] = dataclasses.field(default_factory=list)
    """How each operand must be split. None is whole."""
    moves: Site | None = None
    """If an operand is not split that way yet, or has a second axis that grows."""
    inner: list["Plan"] = dataclasses.field(default_factory=list)
    backward: Backward | None = None
    within: Sites = 0
    """All its sites, those of `inner` too."""


@dataclasses.dataclass(eq=False)
class Plan:
    jaxpr: Any
    args: list[Fact]
    steps: list[Step]
    results: list[Fact]
    consts: dict[int, Site]
    literals: dict[int, Site]
    """Among its results."""
    within: Sites
