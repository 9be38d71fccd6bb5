"""The analysis of the row axis, for constants and for operations that call no jaxpr."""

import contextlib
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from dpjax._core.dtypes import is_key
from dpjax._jaxpr import primitives
from dpjax._jaxpr.interpret import open_jaxpr, shape_of
from dpjax._jaxpr.linearity import Form, added, form_of, form_of_constant
from dpjax._jaxpr.propagate import union
from dpjax._jaxpr.work import multiplications
from dpjax._rows import layouts
from dpjax._rows.draws import is_by_index
from dpjax._rows.facts import Fact, Flag, Kind, Plan, RowAxis, Site, Sites, Step, merged
from dpjax._rows.layouts import EVERY_COMPONENT, Shapes, Split, fits, growing, grows_beside
from dpjax._rows.rules.backward import has_gradient
from dpjax._rows.rules.counts import fit_count
from dpjax._rows.rules.kernels import kernel_labels
from dpjax._rows.side_by_side import changes_settings, check_side_by_side, same_value

# These cannot run with one axis split and another whole.
_NEVER_MIXED = primitives.DRAWING | {lax.split_p.name}


def gathers_by_hand(eqns: Iterator[core.JaxprEqn]) -> bool:
    """Whether the user moves rows between devices, and so has positions and counts in hand."""
    return any(
        primitives.is_collective(eqn) and eqn.primitive.name not in primitives.REDUCTIONS
        for eqn in eqns
    )


class OperationAnalysis:
    """The rules for operations that call no jaxpr. `RowAnalysis` adds those that do."""

    def __init__(
        self,
        sizes: Sequence[int],
        by_hand: bool,
        accumulates: bool = False,
        summed_counts: Collection[int] = (),
    ) -> None:
        """`summed_counts` has the ids of the first trace's literals that are a `psum(len(x))`."""
        self.summed_counts = summed_counts
        self.sizes, self.by_hand, self.accumulates = sizes, by_hand, accumulates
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
        """The latest `RowAxis.inner` of an axis, by its lengths in the traces."""
        self.in_loop = False
        self.rounds = 1
        """How often the scans around the equation that is being read run it."""
        self._path: tuple[Hashable, ...] = ()

    def of_kind(self, *kinds: Kind) -> Sites:
        return sum(site.bit for site in self.sites.values() if site.kind in kinds)

    def resizing(self) -> Sites:
        return sum(site.bit for site in self.sites.values() if site.only_resizes)

    def among(self, sites: Sites) -> list[Site]:
        return [site for site in self.sites.values() if site.bit & sites]

    def site(self, kind: Kind, eqn: core.JaxprEqn | None, part: Hashable = None) -> Site:
        """The same one each time, since the body of a loop is read until nothing changes."""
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

    def plan(self, jaxprs: Sequence[Any], args: Sequence[Fact]) -> Plan:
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

        steps = []
        for number, eqns in enumerate(zip(*(j.eqns for j in opened), strict=True)):
            step = Step(eqns, [])
            with self.inside(number):
                step.args = read([eqn.invars for eqn in eqns], eqns[0], step.literals)
                if changes_settings(eqns):
                    self.whole(step)
                else:
                    self.equation(step)
            own = [step.site, step.moves, *step.literals.values()]
            own += [site for site, _ in step.positions.values()]
            step.within = _bits(own) | union(inner.within for inner in step.inner)
            step.results = list(map(_without_gradient, eqns[0].outvars, step.results))
            facts.update(zip(eqns[0].outvars, step.results, strict=True))
            self._note_readings(step)
            steps.append(step)
        literals: dict[int, Site] = {}
        results = read([j.outvars for j in opened], None, literals)
        within = _bits([*consts.values(), *literals.values()]) | union(s.within for s in steps)
        return Plan(jaxprs[0], list(args), steps, results, consts, literals, within)

    def _note_readings(self, step: Step) -> None:
        for i, fact in enumerate(step.results):
            if fact.rows and fact.rows.inner:
                lengths = tuple(shape_of(eqn.outvars[i])[fact.rows.axis] for eqn in step.eqns)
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
            return Fact(flags=Flag.INLINE | Flag.MANUAL | Flag.PADDING, form=Form.OTHER)
        shapes = tuple(map(shape_of, atoms))
        known = not any(isinstance(x, jax.core.Tracer) or is_key(x) for x in values)
        if known and (rows := self._born(shapes)):
            arrays = [np.asarray(x) for x in values]
            first = arrays[0].flat[0]
            if all((x == first).all() for x in arrays):
                return Fact(rows, form=Form.CONSTANT if first else Form.ZERO)
            if first.dtype.kind in "iu" and all(_counts_up(x, rows.axis) for x in arrays):
                return Fact(rows, own_index=EVERY_COMPONENT)
        if known and (count := fit_count(values, self.sizes, atoms[0].aval.dtype)):
            site = found[part[1]] = self.site(Kind.COUNT, eqn, part)
            site.count = count
            return Fact(sites=site.bit, form=count.form)
        grows = bool(growing(shapes))
        fact = Fact(None, grows, Flag.INLINE if grows else Flag.NONE, form=Form.OTHER)
        if self.by_hand:
            return fact._replace(flags=Flag.INLINE | Flag.MANUAL)
        site = found[part[1]] = self.site(Kind.CONSTANT, eqn, part)
        site.whole = values[-1]
        return fact._replace(sites=site.bit)

    def _born(self, shapes: Shapes) -> RowAxis | None:
        """The rows of a value that is made from nothing, such as zeros."""
        rows = layouts.by_shape(shapes, self.sizes)
        return RowAxis(rows.axis, None) if rows and not grows_beside(shapes, rows) else None

    def equation(self, step: Step) -> None:
        eqn, args = step.eqns[0], step.args
        name = eqn.primitive.name
        if primitives.is_collective(eqn):
            self.collective(step)
        elif name in primitives.IDENTITIES and len(args) == len(eqn.outvars):
            step.results = args
        elif any(fact.batched for fact in args):
            self._on_rows(step)
        elif any(map(growing, layouts.result_shapes(step.eqns))):
            self._from_nothing(step)
        elif len({repr(e.params.get("start_indices", e.params.get("y"))) for e in step.eqns}) > 1:
            self.whole(step)
        else:
            fact = merged(args)._replace(form=form_of(eqn, [fact.form for fact in args]))
            step.results = [self._with_counts(fact, eqn)] * len(eqn.outvars)
        if eqn.primitive is lax.stop_gradient_p:
            step.results = [x._replace(flags=x.flags & ~Flag.ANY_GRADIENT) for x in step.results]

    def _with_counts(self, fact: Fact, eqn: core.JaxprEqn) -> Fact:
        """Beside the user's own collectives, a row count may mean one device's, or the batch's."""
        if not (self.by_hand or self._completed or Flag.MANUAL in fact.flags):
            return fact
        counts = fact.sites & self.of_kind(Kind.COUNT)
        if counts and fact.sites & self._completed:
            self.exchange = self.exchange or eqn
        if fact.sites & self.of_kind(Kind.REDUCTION):
            self.with_sums |= counts
        elif counts and Flag.MANUAL in fact.flags and not self.by_hand:
            # As in `pmean(x.sum()) / len(x)`. It stays one device's, and so counts padding.
            self.manual |= counts
            return fact._replace(sites=fact.sites & ~counts, flags=fact.flags | Flag.PADDING)
        return fact

    def collective(self, step: Step) -> None:
        """The user's own. What goes into it stays one device's, as the user meant it."""
        fact, op = merged(step.args), primitives.REDUCTIONS.get(step.eqns[0].primitive.name)
        if self.accumulates and _completes_sums(step):
            # It would see one micro-batch, so dpjax completes those sums in its place.
            step.site, step.results = self.site(Kind.OWN_SUM, step.eqns[0]), step.args
            self._completed |= fact.sites
            return
        if fact.sites or any(x.batched for x in step.args):
            self.exchange = self.exchange or self.blamed or step.eqns[0]
        self.manual |= fact.sites
        flags = fact.flags & ~Flag.UNMASKED | Flag.INLINE | Flag.MANUAL
        if Flag.UNMASKED in fact.flags and op not in ("max", "min"):
            flags |= Flag.PADDING
        step.results = [
            Fact(None, bool(growing(shapes)), flags, 0, fact.coupling)
            for shapes in layouts.result_shapes(step.eqns)
        ]

    def whole(self, step: Step, kind: Kind = Kind.MIXING, eqn: core.JaxprEqn | None = None) -> None:
        """The operation needs all rows at once."""
        self.use_positions(step)
        step.inner, step.backward, step.moves = [], None, None
        step.layouts = [None] * len(step.args)
        own_rows = any(fact.rows and fact.rows.inner for fact in step.args)
        theirs = any(fact.grows and Flag.MANUAL in fact.flags for fact in step.args)
        extra = Fact(flags=Flag.INLINE | Flag.MANUAL)
        if not self.by_hand or (own_rows and not theirs):
            if kind is Kind.MIXING and primitives.foreign_primitive(step.eqns[0]):
                kind = Kind.UNKNOWN
            elif kind is Kind.MIXING and primitives.has_opaque_kernel(step.eqns[0]):
                kind = Kind.KERNEL
            step.site = self.site(kind, eqn or step.eqns[0])
            step.site.communicates = any(fact.rows for fact in step.args)
            step.site.repeats = self.rounds * multiplications(step.eqns[-1])
            step.site.flags = merged(fact for fact in step.args if fact.rows).flags
            extra = Fact(flags=Flag.INLINE, sites=step.site.bit)
        step.results = [self._after_whole(x, [*step.args, extra]) for x in self._outs(step)]

    def _after_whole(self, shapes: Shapes, facts: Sequence[Fact]) -> Fact:
        """Of a value that every device has computed whole. Each goes on with its own rows of it."""
        rows = None if self.by_hand else layouts.by_shape(shapes, self.sizes)
        fact = merged(facts, rows, grows_beside(shapes, rows))
        return fact if rows else fact._replace(form=Form.OTHER)

    def _outs(self, step: Step) -> list[Shapes]:
        return layouts.result_shapes(step.eqns)

    def _from_nothing(self, step: Step) -> None:
        eqn = step.eqns[0]
        name, rows = eqn.primitive.name, self._born(self._outs(step)[0])
        is_iota = eqn.primitive is lax.iota_p
        if rows and name in primitives.FILLING:
            if eqn.primitive is lax.tile_p and shape_of(eqn.invars[0])[rows.axis] != 1:
                return self.whole(step)
            step.results = [merged(step.args, rows)]
        elif rows and is_iota and eqn.params["dimension"] != rows.axis:
            step.results = [Fact(rows)]
        elif rows and is_iota and jnp.issubdtype(eqn.params["dtype"], jnp.integer):
            step.results = [Fact(rows, own_index=EVERY_COMPONENT)]
        elif rows and name in primitives.DRAWING:
            self._draw(step)
        else:
            self.whole(step)

    def _draw(self, step: Step) -> None:
        """Numbers for each row, from a key without rows."""
        eqn, shapes = step.eqns[0], self._outs(step)[0]
        rows: Any = layouts.by_shape(shapes, self.sizes)
        if Flag.MANUAL in step.args[0].flags:  # The user has made each device a key of its own.
            rows = rows._replace(inner=None)
        elif is_by_index(eqn):
            # A flattened axis can be read in several ways, and dropout's mask follows the value
            # that it was shaped after. A wrong guess costs a gather, and changes no result.
            lengths = tuple(shape[rows.axis] for shape in shapes)
            rows = rows._replace(inner=self._readings.get(lengths, rows.inner))
            step.site = self.site(Kind.NOISE, eqn)
            step.site.flags = step.args[0].flags
        else:
            return self.whole(step)
        step.results = [merged(step.args, rows)] * len(eqn.outvars)

    def use_positions(self, step: Step, own: int | None = None) -> None:
        """Operands that hold positions are used as numbers, but for the component `own`."""
        for i, fact in enumerate(step.args):
            used, kept = fact.own_index, ()
            if own is not None and i == 1:
                used = tuple(c for c in layouts.components(step.eqns, fact) if c != own)
                kept = (own,)  # type: ignore[assignment]
            if not used or not fact.rows:
                continue
            if not self.by_hand:
                site = self.site(Kind.POSITION, step.eqns[0], i)
                shapes = layouts.operand_shapes(step.eqns)[i]
                rows = fact.rows if fact.rows.inner else layouts.by_shape(shapes, self.sizes)
                fact = fact._replace(rows=rows, coupling=fact.coupling | site.bit)
                step.positions[i] = site, fact._replace(own_index=used)
            step.args[i] = fact._replace(own_index=kept)

    def _on_rows(self, step: Step) -> None:
        eqn, args = step.eqns[0], step.args
        if not eqn.outvars:  # Only an effect, such as a print.
            return
        # JAX wraps negative indices around, which brings in the row count. Positions have none.
        tests_sign = eqn.primitive is lax.lt_p and args[1].form is Form.ZERO
        if tests_sign and args[0].own_index == EVERY_COMPONENT:
            step.results = [Fact(args[0].rows, form=Form.ZERO)]
            return
        if eqn.primitive is lax.select_n_p and args[0].form is Form.ZERO and args[1].own_index:
            step.results = [args[1]]
            return
        index: tuple[int, ...] = ()
        if any(fact.own_index for fact in args):
            split = layouts.split_of(step.eqns, args, self.sizes)
            index = layouts.kept_index(step.eqns, args, split) if split else ()
            if not index:
                own = layouts.own_component(step.eqns, args)
                stays = own is not None and split and fits(args[1].rows, split.operands[1])
                self.use_positions(step, own if stays else None)
        split = layouts.split_of(step.eqns, args, self.sizes)
        if split is None or not self._can_run(step, split):
            return self.whole(step)
        facts = self._arranged(step, split)
        if split.op:
            return self._reduction(step, split.op, facts)
        step.results = [
            merged(facts, rows, grows_beside(shapes, rows))._replace(own_index=index)
            if rows
            else merged([*facts, Fact(flags=Flag.INLINE)])._replace(form=Form.OTHER)
            for rows, shapes in zip(split.results, self._outs(step), strict=True)
        ]

    def _can_run(self, step: Step, split: Split) -> bool:
        name, grows = step.eqns[0].primitive.name, any(fact.grows for fact in step.args)
        adds_axis = any(map(grows_beside, self._outs(step), split.results))
        if kernel_labels(step.eqns) and not self.by_hand:  # It runs only as it was traced.
            pairs = zip(step.args, split.operands, strict=True)
            return not (grows or adds_axis or any(x.rows and not own for x, own in pairs))
        if self.by_hand:  # There, zeros or positions may as well belong to the gathered rows.
            own_rows = any(rows and rows.inner for rows in split.operands)
            return not (split.op and adds_axis) and (own_rows or not (grows or split.op))
        if name in primitives.SCATTERS and split.op and adds_axis:
            return False
        return name not in _NEVER_MIXED or not (grows or adds_axis)

    def _arranged(self, step: Step, split: Split) -> list[Fact]:
        """What the results are computed from, once the operands are split as `split` needs."""
        eqn, facts = step.eqns[0], list(step.args)
        step.layouts = split.operands
        pairs = list(zip(facts, split.operands, strict=True))
        moved = [fact for fact, wanted in pairs if not fits(fact.rows, wanted)]
        mixed = any(map(grows_beside, self._outs(step), split.results))
        if self.by_hand:
            moved = [fact for fact in moved if fact.rows and fact.rows.inner]
        if moved or (not self.by_hand and (mixed or any(fact.grows for fact in facts))):
            step.moves = self.site(Kind.MIXING, eqn, "moves")
            step.moves.flags = merged(fact for fact in moved if fact.rows).flags
            step.moves.only_resizes = not moved
            step.moves.communicates = any(fact.rows for fact in moved)
            facts.append(Fact(coupling=step.moves.bit))
        if eqn.primitive in (lax.dynamic_slice_p, lax.dynamic_update_slice_p) and split.operands[0]:
            # All rows are taken, so their start is ignored, and with it the count in its wrapping.
            starts = len(step.args) - len(shape_of(eqn.invars[0]))
            del facts[starts + split.operands[0].axis]
        return facts

    def _reduction(self, step: Step, op: str, facts: list[Fact]) -> None:
        eqn, (shapes,) = step.eqns[0], self._outs(step)
        split = [fact for fact, rows in zip(facts, step.layouts, strict=False) if rows]
        flags, scatters = merged(split).flags, eqn.primitive.name in primitives.SCATTERS
        if scatters and op != "sum" and Flag.GRAD in flags:
            return self.whole(step)  # Its gradient is shared among ties, in a way of its own.
        site = step.site = self.site(Kind.REDUCTION, eqn)
        site.op, site.flags, site.communicates = op, flags, True
        extra = Flag.UNMASKED if op == "sum" and Flag.MASK not in flags else Flag.NONE
        if self.by_hand and any(fact.grows for fact in step.args):
            extra |= Flag.INLINE | Flag.MANUAL
        # What the summands are computed from is coupling, if they were whole values until now.
        summands = merged(facts[scatters:], RowAxis(0))._replace(rows=None)
        facts = [*facts[:scatters], summands, Fact(flags=extra, sites=site.bit)]
        if growing(shapes):
            step.results = [self._after_whole(shapes, [*facts, Fact(flags=Flag.INLINE)])]
            return
        form = Form.LINEAR if op == "sum" else Form.OTHER
        form = added(facts[0].form, form) if scatters else form
        step.results = [merged(facts)._replace(form=form)]


def _completes_sums(step: Step) -> bool:
    """Whether it is a `psum`, over all devices, of plain sums over each one's rows."""
    eqn = step.eqns[0]
    is_sum = primitives.REDUCTIONS.get(eqn.primitive.name) == "sum"
    is_plain = all(x.form is Form.LINEAR and Flag.MANUAL not in x.flags for x in step.args)
    return is_sum and is_plain and not eqn.params.get("axis_index_groups")


def _bits(sites: Sequence[Site | None]) -> Sites:
    return union(site.bit for site in sites if site)


def _without_gradient(atom: Any, fact: Fact) -> Fact:
    if not fact.flags & Flag.ANY_GRADIENT or has_gradient(atom):
        return fact
    return fact._replace(flags=fact.flags & ~Flag.ANY_GRADIENT)


def _counts_up(x: np.ndarray, axis: int) -> bool:
    return bool((np.moveaxis(x, axis, -1) == np.arange(x.shape[axis])).all())
