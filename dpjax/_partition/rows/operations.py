"""The analysis of the batch axis, for constants and for operations that call no jaxpr."""

import contextlib
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from dpjax._core.dtypes import is_key
from dpjax._core.placement import Split
from dpjax._jaxpr import primitives
from dpjax._jaxpr.atoms import has_gradient, open_jaxpr, shape_of
from dpjax._jaxpr.axes import growing
from dpjax._jaxpr.control_flow import union
from dpjax._jaxpr.linearity import Form, added, form_of, form_of_constant
from dpjax._jaxpr.primitives import Trait, has
from dpjax._jaxpr.source_lines import is_called_by
from dpjax._jaxpr.work import multiplications
from dpjax._partition.rows import batch_axis
from dpjax._partition.rows.batch_axis import EVERY_COMPONENT, Shapes, fits, grows_beside
from dpjax._partition.rows.counts import fit_count
from dpjax._partition.rows.draws import is_by_index
from dpjax._partition.rows.facts import (
    NEEDS_ALL_ROWS,
    Fact,
    Flag,
    Kind,
    RowNode,
    RowPlan,
    Site,
    Sites,
    has_whole_batch_axis,
    merged,
)
from dpjax._partition.rows.side_by_side import changes_settings, check_side_by_side, same_value
from dpjax._partition.strategies import Strategy

_SOLVERS = "diffrax", "equinox", "lineax", "optimistix"
"""The packages that use Equinox's `unvmap` only to steer the control flow of a `vmap`."""


def moves_rows_itself(eqns: Iterator[core.JaxprEqn]) -> bool:
    """Whether the user moves rows between devices, and so has positions and counts in hand."""
    return any(primitives.is_collective(eqn) and not has(eqn, Trait.REDUCES) for eqn in eqns)


class OperationAnalysis:
    """The rules for operations that call no jaxpr. `RowAnalysis` adds those that do."""

    def __init__(
        self,
        sizes: Sequence[int],
        has_own_gathers: bool,
        accumulates: bool = False,
        summed_counts: Collection[int] = (),
    ) -> None:
        """Starts an analysis of traces at the row counts in `sizes`.

        `summed_counts` has the ids of the first trace's literals that are a `psum(len(x))`.
        """
        self.summed_counts = summed_counts
        self.sizes, self.has_own_gathers, self.accumulates = sizes, has_own_gathers, accumulates
        self.sites: dict[Hashable, Site] = {}
        self.manual: Sites = 0
        """The sites whose results go on into the user's own collectives."""
        self.blamed: core.JaxprEqn | None = None
        """The user's call of the library function that is being read, if it is one."""
        self.exchange: core.JaxprEqn | None = None
        """One of the user's own collectives that is given rows, or sums over them."""
        self.with_sums: Sites = 0
        """The sites that are combined with a sum over rows, as a mean's divisor is."""
        self._completed: Sites = 0
        """The sums that dpjax completes in place of the user's `psum`."""
        self._readings: dict[tuple[int, ...], int] = {}
        """The latest `Split.inner` of an axis, by its lengths in the traces."""
        self.in_loop = False
        self.rounds = 1
        """How often the scans around the equation that is being read run it."""
        self._path: tuple[Hashable, ...] = ()

    def of_kind(self, *kinds: Kind) -> Sites:
        return sum(site.bit for site in self.sites.values() if site.kind in kinds)

    def with_whole_shapes(self) -> Sites:
        """The sites that make values for all rows. Their shapes fit only if all or none are on."""
        return self.of_kind(*NEEDS_ALL_ROWS) | _bits(
            [x for x in self.sites.values() if x.returns_rows]
        )

    def resizing(self) -> Sites:
        return sum(site.bit for site in self.sites.values() if site.only_resizes)

    def among(self, sites: Sites) -> list[Site]:
        return [site for site in self.sites.values() if site.bit & sites]

    def site(self, kind: Kind, eqn: core.JaxprEqn | None, part: Hashable = None) -> Site:
        """The site of that kind here. It is made once, though a loop's body is read many times."""
        new = Site(len(self.sites), kind, self.blamed or eqn, self.in_loop)
        return self.sites.setdefault((self._path, kind, part), new)

    @contextlib.contextmanager
    def inside(self, part: Hashable) -> Iterator[None]:
        before = self._path, self.blamed, self.in_loop, self.rounds
        self._path += (part,)
        try:
            yield
        finally:
            self._path, self.blamed, self.in_loop, self.rounds = before

    def plan(self, jaxprs: Sequence[Any], args: Sequence[Fact]) -> RowPlan:
        opened = [open_jaxpr(jaxpr) for jaxpr in jaxprs]
        check_side_by_side(opened)
        facts = dict(zip(opened[0].invars, args, strict=True))
        consts: dict[int, Site] = {}
        for i, variables in enumerate(zip(*(j.constvars for j in opened), strict=True)):
            user = next((eqn for eqn in opened[0].eqns if variables[0] in eqn.invars), None)
            values = [jaxpr.consts[i] for jaxpr in jaxprs]
            facts[variables[0]] = self._constant(values, variables, user, ("const", i), consts)

        def read(atoms: Any, eqn: core.JaxprEqn | None, found: dict[int, Site]) -> list[Fact]:
            return [
                self._constant([v.val for v in own], own, eqn, ("literal", i), found)
                if isinstance(own[0], core.Literal)
                else facts[own[0]]
                for i, own in enumerate(zip(*atoms, strict=True))
            ]

        nodes = []
        for number, eqns in enumerate(zip(*(j.eqns for j in opened), strict=True)):
            node = RowNode(eqns, [])
            with self.inside(number):
                node.args = read([eqn.invars for eqn in eqns], eqns[0], node.literals)
                if changes_settings(eqns):
                    self.whole(node)
                else:
                    self.equation(node)
            own = [node.site, node.moves, *node.literals.values()]
            own += [site for site, _ in node.positions.values()]
            node.within = _bits(own) | union(inner.within for inner in node.inner)
            node.results = list(map(_without_gradient, eqns[0].outvars, node.results))
            facts.update(zip(eqns[0].outvars, node.results, strict=True))
            self._note_readings(node)
            nodes.append(node)
        literals: dict[int, Site] = {}
        results = read([j.outvars for j in opened], None, literals)
        within = _bits([*consts.values(), *literals.values()]) | union(s.within for s in nodes)
        return RowPlan(jaxprs[0], list(args), nodes, results, consts, literals, within)

    def _note_readings(self, node: RowNode) -> None:
        for i, fact in enumerate(node.results):
            if fact.rows and fact.rows.inner:
                lengths = tuple(shape_of(eqn.outvars[i])[fact.rows.axis] for eqn in node.eqns)
                self._readings[lengths] = fact.rows.inner

    def _constant(
        self,
        values: Sequence[Any],
        atoms: Sequence[Any],
        eqn: core.JaxprEqn | None,
        part: tuple[str, int],
        found: dict[int, Site],
    ) -> Fact:
        if all(same_value(values[0], other) for other in values[1:]):
            return Fact(form=form_of_constant(values[0]))
        if id(atoms[0]) in self.summed_counts:
            self.exchange = self.exchange or eqn
            return Fact(
                flags=Flag.NEEDS_PER_ROW_VALUES | Flag.FROM_OWN_COLLECTIVE | Flag.PADDING,
                form=Form.OTHER,
            )
        shapes = tuple(map(shape_of, atoms))
        known = not any(isinstance(x, jax.core.Tracer) or is_key(x) for x in values)
        if known and (rows := self._batch_axis_of_constant(shapes)):
            arrays = [np.asarray(x) for x in values]
            first = arrays[0].flat[0]
            if all((x == first).all() for x in arrays):
                return Fact(rows, form=Form.CONSTANT if first else Form.ZERO)
            if first.dtype.kind in "iu" and all(_counts_up(x, rows.axis) for x in arrays):
                return Fact(rows, own_positions=EVERY_COMPONENT)
        if known and (count := fit_count(values, self.sizes, atoms[0].aval.dtype)):
            site = found[part[1]] = self.site(Kind.COUNT, eqn, part)
            site.count = count
            return Fact(sites=site.bit, form=count.form)
        has_axis = bool(growing(shapes))
        fact = Fact(
            None, has_axis, Flag.NEEDS_PER_ROW_VALUES if has_axis else Flag.NONE, form=Form.OTHER
        )
        if self.has_own_gathers:
            return fact._replace(flags=Flag.NEEDS_PER_ROW_VALUES | Flag.FROM_OWN_COLLECTIVE)
        site = found[part[1]] = self.site(Kind.CONSTANT, eqn, part)
        site.whole = values[-1]
        return fact._replace(sites=site.bit)

    def _batch_axis_of_constant(self, shapes: Shapes) -> Split | None:
        """The batch axis of a value that is made from nothing, such as zeros."""
        rows = batch_axis.by_shape(shapes, self.sizes)
        return Split(rows.axis, None) if rows and not grows_beside(shapes, rows) else None

    def equation(self, node: RowNode) -> None:
        eqn, args = node.eqns[0], node.args
        if primitives.is_collective(eqn):
            self.collective(node)
        elif primitives.is_identity(eqn):
            node.results = args
        elif any(fact.batched for fact in args):
            self._on_rows(node)
        elif any(map(growing, batch_axis.result_shapes(node.eqns))):
            self._from_nothing(node)
        elif len({repr(e.params.get("start_indices", e.params.get("y"))) for e in node.eqns}) > 1:
            self.whole(node)
        else:
            fact = merged(args)._replace(form=form_of(eqn, [fact.form for fact in args]))
            node.results = [self._with_counts(fact, eqn)] * len(eqn.outvars)
        if eqn.primitive is lax.stop_gradient_p:
            node.results = [x._replace(flags=x.flags & ~Flag.ANY_GRADIENT) for x in node.results]

    def _with_counts(self, fact: Fact, eqn: core.JaxprEqn) -> Fact:
        """`fact`, adjusted for row counts that meet the user's own collectives.

        There a row count may mean one device's, or the batch's.
        """
        if not (self.has_own_gathers or self._completed or Flag.FROM_OWN_COLLECTIVE in fact.flags):
            return fact
        counts = fact.sites & self.of_kind(Kind.COUNT)
        if counts and fact.sites & self._completed:
            self.exchange = self.exchange or eqn
        if fact.sites & self.of_kind(Kind.REDUCTION):
            self.with_sums |= counts
        elif counts and Flag.FROM_OWN_COLLECTIVE in fact.flags and not self.has_own_gathers:
            # As in `pmean(x.sum()) / len(x)`. It stays one device's, and so counts padding.
            self.manual |= counts
            return fact._replace(sites=fact.sites & ~counts, flags=fact.flags | Flag.PADDING)
        return fact

    def collective(self, node: RowNode) -> None:
        """Places a collective of the user's. Its operands stay one device's, as they were meant."""
        fact, op = merged(node.args), primitives.rule_of(node.eqns[0]).op
        if self.accumulates and _completes_sums(node):
            # It would see one micro-batch, so dpjax completes those sums in its place.
            node.site, node.results = self.site(Kind.OWN_SUM, node.eqns[0]), node.args
            self._completed |= fact.sites
            return
        if fact.sites or any(x.batched for x in node.args):
            self.exchange = self.exchange or self.blamed or node.eqns[0]
        self.manual |= fact.sites
        flags = fact.flags & ~Flag.UNMASKED | Flag.NEEDS_PER_ROW_VALUES | Flag.FROM_OWN_COLLECTIVE
        if Flag.UNMASKED in fact.flags and op not in ("max", "min"):
            flags |= Flag.PADDING
        node.results = [
            Fact(None, bool(growing(shapes)), flags, 0, fact.coupling)
            for shapes in batch_axis.result_shapes(node.eqns)
        ]

    def whole(
        self, node: RowNode, kind: Kind = Kind.MIXING, eqn: core.JaxprEqn | None = None
    ) -> None:
        """Places an operation that needs all rows at once."""
        self.use_positions(node)
        node.inner, node.backward, node.moves = [], None, None
        node.operand_splits = [None] * len(node.args)
        own_rows = any(fact.rows and fact.rows.inner for fact in node.args)
        theirs = any(
            fact.has_whole_batch_axis and Flag.FROM_OWN_COLLECTIVE in fact.flags
            for fact in node.args
        )
        extra = Fact(flags=Flag.NEEDS_PER_ROW_VALUES | Flag.FROM_OWN_COLLECTIVE)
        if not self.has_own_gathers or (own_rows and not theirs):
            foreign = set(primitives.foreign_primitives(node.eqns[0]))
            if kind is Kind.MIXING and not foreign <= primitives.RULES.keys():
                kind = Kind.UNKNOWN
            elif (
                kind is Kind.MIXING and primitives.holds(node.eqns[0], Trait.OPAQUE) and not foreign
            ):
                kind = Kind.KERNEL
            node.site = self.site(kind, eqn or node.eqns[0])
            node.site.communicates = any(fact.rows for fact in node.args)
            node.site.repeats = self.rounds * multiplications(node.eqns[-1])
            node.site.flags = merged(fact for fact in node.args if fact.rows).flags
            extra = Fact(flags=Flag.NEEDS_PER_ROW_VALUES, sites=node.site.bit)
        node.results = [self._after_whole(x, [*node.args, extra]) for x in self._outs(node)]

    def _after_whole(self, shapes: Shapes, facts: Sequence[Fact]) -> Fact:
        """The fact of a value that all parts compute whole, and then take their own rows of."""
        rows = None if self.has_own_gathers else self._likeliest_rows(shapes)
        fact = merged(facts, rows, grows_beside(shapes, rows))
        return fact if rows else fact._replace(form=Form.OTHER)

    def _likeliest_rows(self, shapes: Shapes) -> Split | None:
        """The likeliest batch axis of a value of these shapes.

        A flattened axis can be read in several ways, so this follows the latest axis of its length.

        Dropout's mask then follows the value that it was shaped after. A wrong guess costs a
        gather, and changes no result.
        """
        if (rows := batch_axis.by_shape(shapes, self.sizes)) is None:
            return None
        lengths = tuple(shape[rows.axis] for shape in shapes)
        return Split(rows.axis, self._readings.get(lengths, rows.inner))

    def _outs(self, node: RowNode) -> list[Shapes]:
        return batch_axis.result_shapes(node.eqns)

    def _from_nothing(self, node: RowNode) -> None:
        eqn = node.eqns[0]
        rows = self._batch_axis_of_constant(self._outs(node)[0])
        is_iota = eqn.primitive is lax.iota_p
        if rows and has(eqn, Trait.FILLS):
            if eqn.primitive is lax.tile_p and shape_of(eqn.invars[0])[rows.axis] != 1:
                return self.whole(node)
            node.results = [merged(node.args, rows)]
        elif rows and is_iota and eqn.params["dimension"] != rows.axis:
            node.results = [Fact(rows)]
        elif rows and is_iota and jnp.issubdtype(eqn.params["dtype"], jnp.integer):
            node.results = [Fact(rows, own_positions=EVERY_COMPONENT)]
        elif rows and has(eqn, Trait.BY_INDEX):
            self._draw(node)
        else:
            self.whole(node)

    def _draw(self, node: RowNode) -> None:
        """Places a draw of numbers for each row, from a key without rows."""
        eqn, shapes = node.eqns[0], self._outs(node)[0]
        rows: Any = self._likeliest_rows(shapes)
        if (
            Flag.FROM_OWN_COLLECTIVE in node.args[0].flags
        ):  # The user has made each device a key of its own.
            rows = Split(rows.axis, None)
        elif is_by_index(eqn):
            node.site = self.site(Kind.NOISE, eqn)
            node.site.flags = node.args[0].flags
        else:
            return self.whole(node)
        node.results = [merged(node.args, rows)] * len(eqn.outvars)

    def use_positions(self, node: RowNode, own: int | None = None) -> None:
        """Records that operands with rows' positions are used as numbers, except entry `own`."""
        for i, fact in enumerate(node.args):
            used, kept = fact.own_positions, ()
            if own is not None and i == 1:
                used = tuple(c for c in batch_axis.components(node.eqns, fact) if c != own)
                kept = (own,)  # type: ignore[assignment]
            if not used or not fact.rows:
                continue
            if not self.has_own_gathers:
                site = self.site(Kind.POSITION, node.eqns[0], i)
                shapes = batch_axis.operand_shapes(node.eqns)[i]
                rows = fact.rows if fact.rows.inner else batch_axis.by_shape(shapes, self.sizes)
                fact = fact._replace(rows=rows, coupling=fact.coupling | site.bit)
                node.positions[i] = site, fact._replace(own_positions=used)
            node.args[i] = fact._replace(own_positions=kept)

    def _on_rows(self, node: RowNode) -> None:
        eqn, args = node.eqns[0], node.args
        if not eqn.outvars:  # Only an effect, such as a print.
            return
        if has(eqn, Trait.UNVMAP) and is_called_by(eqn, _SOLVERS, "_unvmap.py"):
            # They skip work that no row needs, and each row's result is the same either way.
            node.results = [merged([*args, Fact(flags=Flag.NEEDS_PER_ROW_VALUES | Flag.PER_PART)])]
            return
        # JAX wraps negative indices around, which brings in the row count. Positions have none.
        tests_sign = eqn.primitive is lax.lt_p and args[1].form is Form.ZERO
        if tests_sign and args[0].own_positions == EVERY_COMPONENT:
            node.results = [Fact(args[0].rows, form=Form.ZERO)]
            return
        if eqn.primitive is lax.select_n_p and args[0].form is Form.ZERO and args[1].own_positions:
            node.results = [args[1]]
            return
        if not self.has_own_gathers and batch_axis.picks_across_rows(node.eqns, args):
            self.whole(node)
            node.operand_splits[0] = args[
                0
            ].rows  # The few entries are gathered, and not the matrix.
            return
        index: tuple[int, ...] = ()
        if any(fact.own_positions for fact in args):
            strategy = batch_axis.strategy_of(node.eqns, args, self.sizes)
            index = batch_axis.kept_positions(node.eqns, args, strategy) if strategy else ()
            if not index:
                own = batch_axis.own_component(node.eqns, args)
                stays = own is not None and strategy and fits(args[1].rows, strategy.operands[1])
                self.use_positions(node, own if stays else None)
        strategy = batch_axis.strategy_of(node.eqns, args, self.sizes)
        if strategy is None or not self._can_run(node, strategy):
            return self.whole(node)
        facts = self._arranged(node, strategy)
        if strategy.op:
            return self._reduction(node, strategy.op, facts)
        node.results = [
            merged(facts, rows, grows_beside(shapes, rows))._replace(own_positions=index)
            if rows
            else merged([*facts, Fact(flags=Flag.NEEDS_PER_ROW_VALUES)])._replace(form=Form.OTHER)
            for rows, shapes in zip(strategy.results, self._outs(node), strict=True)
        ]

    def _can_run(self, node: RowNode, strategy: Strategy) -> bool:
        eqn, has_axis = node.eqns[0], has_whole_batch_axis(node.args)
        adds_axis = any(map(grows_beside, self._outs(node), strategy.results))
        if batch_axis.is_kernel(eqn) and not self.has_own_gathers:
            pairs = zip(node.args, strategy.operands, strict=True)
            return not (has_axis or adds_axis or any(x.rows and not own for x, own in pairs))
        if self.has_own_gathers:  # Zeros or positions may then belong to the gathered rows.
            own_rows = any(rows and rows.inner for rows in strategy.operands)
            return not (strategy.op and adds_axis) and (own_rows or not (has_axis or strategy.op))
        if has(eqn, Trait.SCATTERS) and strategy.op and adds_axis:
            return False
        # These cannot run with one axis split and another whole.
        is_rigid = has(eqn, Trait.BY_INDEX) or eqn.primitive is lax.split_p
        return not (is_rigid and (has_axis or adds_axis))

    def _arranged(self, node: RowNode, strategy: Strategy) -> list[Fact]:
        """The facts that the results come from, once the operands are split as `strategy` needs."""
        eqn, facts = node.eqns[0], list(node.args)
        node.operand_splits = strategy.operands
        pairs = list(zip(facts, strategy.operands, strict=True))
        moved = [fact for fact, wanted in pairs if not fits(fact.rows, wanted)]
        mixed = any(map(grows_beside, self._outs(node), strategy.results))
        if self.has_own_gathers:
            moved = [fact for fact in moved if fact.rows and fact.rows.inner]
        if moved or (not self.has_own_gathers and (mixed or has_whole_batch_axis(facts))):
            node.moves = self.site(Kind.MIXING, eqn, "moves")
            node.moves.flags = merged(fact for fact in moved if fact.rows).flags
            node.moves.only_resizes = not moved
            node.moves.communicates = any(fact.rows for fact in moved)
            facts.append(Fact(coupling=node.moves.bit))
        if (
            eqn.primitive in (lax.dynamic_slice_p, lax.dynamic_update_slice_p)
            and strategy.operands[0]
        ):
            # All rows are taken, so their start is ignored, and with it the count in its wrapping.
            starts = len(node.args) - len(shape_of(eqn.invars[0]))
            del facts[starts + strategy.operands[0].axis]
        return facts

    def _reduction(self, node: RowNode, op: str, facts: list[Fact]) -> None:
        eqn, (shapes,) = node.eqns[0], self._outs(node)
        reduced = [fact for fact, rows in zip(facts, node.operand_splits, strict=False) if rows]
        flags, scatters = merged(reduced).flags, has(eqn, Trait.SCATTERS)
        base, summands = (facts[:1], facts[1:]) if scatters else ([], facts)
        if scatters and op != "sum" and Flag.GRAD in flags:
            return self.whole(node)  # Its gradient is shared among ties, in a way of its own.
        site = node.site = self.site(Kind.REDUCTION, eqn)
        site.op, site.flags, site.communicates = op, flags, True
        extra = Flag.UNMASKED if op == "sum" and Flag.MASK not in flags else Flag.NONE
        if self.has_own_gathers and has_whole_batch_axis(node.args):
            extra |= Flag.NEEDS_PER_ROW_VALUES | Flag.FROM_OWN_COLLECTIVE
        # What the summands are computed from is coupling, if they were whole values until now.
        facts = [
            *base,
            merged(summands, Split(0))._replace(rows=None),
            Fact(flags=extra, sites=site.bit),
        ]
        if growing(shapes):
            site.returns_rows = True
            node.results = [
                self._after_whole(shapes, [*facts, Fact(flags=Flag.NEEDS_PER_ROW_VALUES)])
            ]
            return
        form = Form.LINEAR if op == "sum" else Form.OTHER
        form = added(facts[0].form, form) if scatters else form
        node.results = [merged(facts)._replace(form=form)]


def _completes_sums(node: RowNode) -> bool:
    """Whether the node is a `psum`, over all devices, of plain sums over each one's rows."""
    eqn = node.eqns[0]
    is_sum = primitives.rule_of(eqn).op == "sum"
    is_plain = all(
        x.form is Form.LINEAR and Flag.FROM_OWN_COLLECTIVE not in x.flags for x in node.args
    )
    return is_sum and is_plain and not eqn.params.get("axis_index_groups")


def _bits(sites: Sequence[Site | None]) -> Sites:
    return union(site.bit for site in sites if site)


def _without_gradient(atom: Any, fact: Fact) -> Fact:
    if not fact.flags & Flag.ANY_GRADIENT or has_gradient(atom):
        return fact
    return fact._replace(flags=fact.flags & ~Flag.ANY_GRADIENT)


def _counts_up(x: np.ndarray, axis: int) -> bool:
    return bool((np.moveaxis(x, axis, -1) == np.arange(x.shape[axis])).all())
