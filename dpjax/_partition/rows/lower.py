"""Lowering a plan to the code of one part of the batch.

Equations without an active site run as they were traced, so a loss that treats rows one by one
compiles to the program that its author wrote.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._core.dtypes import accumulation_dtype, is_inexact
from dpjax._core.placement import REPLICATED, Partial
from dpjax._core.topology import AXIS
from dpjax._jaxpr import overflow, primitives
from dpjax._jaxpr.atoms import dtype_of, is_kind, open_jaxpr, variables
from dpjax._jaxpr.control_flow import rebuild
from dpjax._jaxpr.interpret import bind, interpret
from dpjax._jaxpr.primitives import Trait, has
from dpjax._partition.reshard import COMBINE, neutral, reshard
from dpjax._partition.rows import parts
from dpjax._partition.rows.backward import has_backward_rule
from dpjax._partition.rows.batch_axis import fits, is_kernel
from dpjax._partition.rows.draws import own_draw
from dpjax._partition.rows.facts import NEEDS_ALL_ROWS, Flag, Kind, RowNode, RowPlan, Site, Sites
from dpjax._partition.rows.parts import AllParts, Part, Term
from dpjax._partition.strategies import Strategy, resized
from dpjax._runtime.compat import custom_call

Constant = Callable[[Site | None, Any], Any]
"""A function from a constant of the trace, and its site if any, to its value on this part."""
Terms = dict[int, Term]
"""Terms by the number of their site. Those from inside a scan are stacked."""


class Choices(NamedTuple):
    """What becomes of each site. A site in no set sees this part's rows, and its padding."""

    global_sites: Sites = 0
    """The sites that give their whole-batch results, by a collective where they stand."""
    masked: Sites = 0
    """The sites that give their results on this part's real rows."""
    reported: Sites = 0
    """The reductions that also yield a `Term`, to be totalled later."""
    estimates: bool = False
    """Whether the terms of integer sums come with an estimate."""
    accumulates: bool = False
    """Whether each device has several parts."""

    @property
    def active(self) -> Sites:
        return self.global_sites | self.masked | self.reported


class Lowering:
    """Runs plans on one part, and collects the `terms` of the reported reductions."""

    def __init__(self, choices: Choices, part: Part) -> None:
        self.choices, self.part, self.peers = choices, part, AllParts(part, choices.accumulates)
        self.terms: Terms = {}

    def run(self, plan: RowPlan, args: Sequence[Any]) -> list[Any]:
        values, read = environment(plan, args, self._constant)
        for nodes in self._rounds(plan):
            waiting = []
            for node in nodes:
                eqn = node.eqns[0]
                operands = read(eqn.invars, node.literals)
                if node.within & self.choices.active:
                    operands = self._arranged(node, operands)
                if not self._is_total(node):
                    values.update(zip(eqn.outvars, self._node(node, operands), strict=True))
                else:
                    waiting.append((node, operands, self._term(node, operands)))
            for (node, operands, _), total in zip(waiting, self._totals(waiting), strict=True):
                (result,) = self._own(node, [completed(node, operands, total)])
                values[node.eqns[0].outvars[0]] = result
        return read(open_jaxpr(plan.jaxpr).outvars, plan.literals)

    def _is_on(self, site: Site | None) -> bool:
        return site is not None and bool(site.bit & self.choices.global_sites)

    def _is_total(self, node: RowNode) -> bool:
        return self._is_on(node.site) and node.site.kind is Kind.REDUCTION  # type: ignore[union-attr]

    def _rounds(self, plan: RowPlan) -> list[list[RowNode]]:
        """The nodes, grouped so that totals which need nothing of each other share a collective."""
        ready: dict[Any, int] = {}
        numbers = []
        for node in plan.nodes:
            eqn = node.eqns[0]
            number = max((ready.get(v, 0) for v in variables(eqn.invars)), default=0)
            numbers.append(number)
            ready.update(dict.fromkeys(eqn.outvars, number + 1 if self._is_total(node) else number))
        ordered = sorted(zip(numbers, plan.nodes, strict=True), key=lambda pair: pair[0])
        return [[x for _, x in own] for _, own in itertools.groupby(ordered, lambda pair: pair[0])]

    def _constant(self, site: Site | None, value: Any) -> Any:
        if site and self._is_on(site):
            return site.count.at(self.part.real_rows) if site.count else site.whole
        if site and site.count and site.bit & self.choices.masked:
            return site.count.at(self.part.mask.sum())
        return value

    def _arranged(self, node: RowNode, operands: list[Any]) -> list[Any]:
        """The operands with global positions, and split as the node needs them."""
        for i, (use, fact) in node.positions.items():
            if self._is_on(use):
                operands[i] = parts.global_positions(operands[i], fact, self.part)
        if not self._is_on(node.site if _needs_all_rows(node) else node.moves):
            return operands
        pairs = list(
            zip(node.args, node.operand_splits or [x.rows for x in node.args], strict=True)
        )
        old = [
            (wanted if fits(fact.rows, wanted) else fact.rows) or REPLICATED
            for fact, wanted in pairs
        ]
        return reshard(operands, old, [wanted or REPLICATED for _, wanted in pairs], self.peers)

    def _own(self, node: RowNode, wholes: list[Any]) -> list[Any]:
        """This part's rows of results that were computed whole."""
        new = [fact.rows or REPLICATED for fact in node.results]
        return reshard(wholes, [REPLICATED] * len(wholes), new, self.peers)

    def _node(self, node: RowNode, operands: list[Any]) -> list[Any]:
        """The results of a node that is not a global reduction."""
        eqn, site, active = node.eqns[0], node.site, node.within & self.choices.active
        if not active:
            return bind(eqn, operands)
        if site and site.kind is Kind.BACKWARD and self._is_on(site):
            if node.backward:
                return self._with_backward(node, operands)
            return _no_gradient(bind(eqn, operands))
        # A custom derivative that comes this far has no gradient, so it is a plain call too.
        if node.inner and (has(eqn, Trait.PLAIN_CALL) or custom_call(eqn)):
            return self.run(node.inner[0], operands)
        if node.inner:
            return self._nested(node, operands)
        if site and site.kind is Kind.REDUCTION and site.bit & self.choices.active:
            term = self._term(node, operands)
            if site.bit & self.choices.masked:
                return [completed(node, operands, term.value)]
        elif site and self._is_on(site):
            rewrites = {Kind.NOISE: self._noise, Kind.CHECK: _checked, Kind.OWN_SUM: _unchanged}
            return rewrites.get(site.kind, self._whole)(node, operands)
        results = bind(self._sized(node), operands)
        if eqn.primitive is lax.broadcast_in_dim_p and self._is_on(node.moves):
            # Should this matrix be needed by its other axis, only the operand has to be gathered.
            small = reshard(
                operands, [node.operand_splits[0] or REPLICATED], [REPLICATED], self.peers
            )[0]
            shape, dims = node.eqns[-1].params["shape"], eqn.params["broadcast_dimensions"]
            self.peers.remember(results[0], self.peers.broadcast(small, shape, dims))
        return results

    def _sized(self, node: RowNode) -> core.JaxprEqn:
        """The equation, for operands with this part's rows on one axis and all rows on others."""
        if not self._is_on(node.moves) or is_kernel(node.eqns[0]):
            return node.eqns[0]
        strategy, local = Strategy(node.operand_splits, [node.results[0].rows]), node.eqns[0].params
        return resized(node.eqns[-1], strategy, lambda name, axis: local[name][axis])

    def _whole(self, node: RowNode, operands: list[Any]) -> list[Any]:
        """This part's rows of an operation that runs as on one device."""

        def changed(change: Any, values: list[Any], facts: Any) -> list[Any]:
            pairs = zip(values, facts, strict=True)
            return [change(x) if fact.flags & Flag.ANY_GRADIENT else x for x, fact in pairs]

        eqn = node.eqns[-1]
        if eqn.primitive is lax.iota_p:
            shape, axis = eqn.params["shape"], eqn.params["dimension"]
            counted = lax.iota(eqn.params["dtype"], shape[axis])
            return self._own(node, [self.peers.broadcast(counted, shape, [axis])])
        if eqn.primitive is lax.gather_p and (rows := node.operand_splits[0]):
            return self._own(node, [self.peers.picked(eqn, operands[0], rows, operands[1])])
        if not has_backward_rule(eqn):
            return self._own(node, bind(eqn, operands))
        results = bind(eqn, changed(self.peers.with_shared_cotangent, operands, node.args))
        return self._own(node, changed(self.peers.with_whole_cotangent, results, node.results))

    def _noise(self, node: RowNode, operands: list[Any]) -> list[Any]:
        eqn, rows = node.eqns[0], node.results[0].rows
        assert rows
        return bind(eqn, operands, lambda keys: own_draw(eqn, keys, rows, self.part))

    def _term(self, node: RowNode, operands: list[Any]) -> Term:
        site, eqn, operands = node.site, self._sized(node), list(operands)
        assert site
        i = next(i for i, rows in enumerate(node.operand_splits) if rows)
        if has(eqn, Trait.SCATTERS):
            base = jax.typeof(operands[0])
            i, operands[0] = 2, jnp.full(base.shape, neutral(site.op, base.dtype))
            # Padding repeats indices.
            promises = {"unique_indices": False, "indices_are_sorted": False}
            eqn = eqn.replace(params=eqn.params | promises)
        rows: Any = node.operand_splits[i]
        operands[i] = parts.masked(operands[i], rows, self.part.mask, site.op)
        finds_ties = site.op != "sum" and Flag.GRAD in site.flags
        if finds_ties:
            # The gradient goes where the operand equals the extreme. Were XLA to compute the
            # operand again for that, the last bit might differ, and the gradient be lost.
            operands[i] = lax.optimization_barrier(operands[i])
        (value,), ties = bind(eqn, operands), None
        if finds_ties:
            axes = eqn.params["axes"]
            ties = (operands[i] == jnp.expand_dims(value, axes)).sum(axes, dtype=jnp.float32)
        estimate = overflow.estimate(eqn, operands) if self.choices.estimates else None
        term = Term(value.astype(accumulation_dtype(value.dtype)), ties, estimate)
        if site.bit & self.choices.reported:
            self.terms[site.number] = term
        return term

    def _totals(self, waiting: Sequence[tuple[RowNode, Any, Term]]) -> list[jax.Array]:
        terms, sites = [term for *_, term in waiting], [node.site for node, *_ in waiting]
        totals = self.peers.totals(terms, [site.op for site in sites if site])

        def with_gradient(term: Term, total: jax.Array, share: jax.Array | None) -> jax.Array:
            """`total`, with a gradient if it is a maximum or a minimum.

            The collectives that take extremes have no gradient, so a sum of zeros carries it.
            """
            if share is None:
                return total
            own = parts.carried(term.value, share)
            zeros = jnp.where(jnp.isfinite(total), own - lax.stop_gradient(own), 0)
            return total + self.peers.summed(zeros)

        return [with_gradient(term, *pair) for term, pair in zip(terms, totals, strict=True)]

    def _nested(self, node: RowNode, operands: list[Any]) -> list[Any]:
        """A loop, cond or checkpoint, rebuilt around its rewritten bodies."""

        def body(i: int, operands: list[Any], _: None) -> tuple[list[Any], Terms]:
            inner = Lowering(self.choices, self.part)
            return inner.run(node.inner[i], operands), inner.terms

        results, terms = rebuild(node.eqns[0], operands, body)
        self.terms.update(terms)
        return results

    def _with_backward(self, node: RowNode, operands: list[Any]) -> list[Any]:
        """A custom derivative whose rule runs as it would on the whole batch."""
        rule: Any = node.backward
        masked, accumulates = rule.plan.within & ~rule.global_sites, self.choices.accumulates
        choices = Choices(rule.global_sites, masked, accumulates=accumulates)
        summed = {i for i, site in rule.seeds.items() if site.bit & rule.global_sites}

        @jax.custom_vjp
        def forward(operands: list[Any], part: Part) -> list[Any]:
            if node.inner and node.inner[0].within & self.choices.active:
                return Lowering(self.choices, part).run(node.inner[0], operands)
            return bind(node.eqns[0], operands)

        def backward(saved: tuple[list[Any], Part], given: list[Any]) -> tuple[list[Any], None]:
            operands, part = saved
            # JAX refused cotangents for these, so one device would fail on any that is not zero.
            refused = [
                x.any() for i, x in enumerate(given) if i not in rule.results and is_inexact(x)
            ]
            inner = Lowering(choices, part)
            given = [
                inner.peers.summed(given[i]) if i in summed else given[i] for i in rule.results
            ]
            results = inner.run(rule.plan, [*operands, *given])
            cotangents: list[Any] = [None] * len(operands)
            for i, x, complete in zip(rule.operands, results, rule.complete, strict=True):
                rows, x = node.args[i].rows, jnp.asarray(x)
                # A nonlinear rule may turn the zero cotangent of padding into anything.
                x = parts.masked(x, rows, part.mask) if rows and is_inexact(x) else x
                x = jnp.where(jnp.stack(refused).any(), jnp.nan, x) if refused else x
                placement = REPLICATED if complete else Partial()
                (cotangents[i],) = reshard([x], [placement], [Partial()], inner.peers)
            return cotangents, None

        forward.defvjp(lambda *args: (forward(*args), args), backward)
        return forward(operands, self.part)


def environment(
    plan: RowPlan, args: Sequence[Any], constant: Constant
) -> tuple[dict[Any, Any], Any]:
    """The values of a plan's variables so far, and a function that reads operands from them."""
    jaxpr = open_jaxpr(plan.jaxpr)
    values = dict(zip(jaxpr.invars, args, strict=True))
    for i, v in enumerate(jaxpr.constvars):
        values[v] = constant(plan.consts.get(i), plan.jaxpr.consts[i])

    def read(atoms: Sequence[Any], literals: dict[int, Site]) -> list[Any]:
        return [
            constant(literals.get(i), v.val) if isinstance(v, core.Literal) else values.get(v)
            for i, v in enumerate(atoms)
        ]

    return values, read


def _needs_all_rows(node: RowNode) -> bool:
    return node.site is not None and node.site.kind in NEEDS_ALL_ROWS


def completed(node: RowNode, operands: Sequence[Any], total: Any) -> jax.Array:
    """A reduction's result, from the total of its terms."""
    eqn = node.eqns[0]
    total = jnp.asarray(total).astype(dtype_of(eqn.outvars[0]))
    if not has(eqn, Trait.SCATTERS):
        return total
    return COMBINE[node.site.op](operands[0], total)  # type: ignore[union-attr]


@jax.custom_vjp
def _no_gradient(results: list[Any]) -> list[Any]:
    """The results of an operation whose backward rule could not be read.

    A step that needs their gradient falls back to `jit`. The operation keeps its own forward rule,
    so an error which that raises on one device is raised here too.
    """
    return results


def _refuse_gradient(*_: Any) -> NoReturn:
    raise ValueError("its backward rule cannot be traced by itself")


_no_gradient.defvjp(lambda results: (results, None), _refuse_gradient)


def _unchanged(_: RowNode, operands: list[Any]) -> list[Any]:
    return operands


def _checked(node: RowNode, operands: list[Any]) -> list[Any]:
    """`equinox.error_if`, raising on all devices. If one raised alone, the others would hang."""

    def rule(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        results = bind(eqn, args)
        if has(eqn, Trait.UNVMAP) and is_kind(eqn.outvars[0], jnp.bool_):
            return [lax.pmax(results[0].astype(jnp.int32), AXIS) > 0]
        return results

    return interpret(primitives.callee(node.eqns[0]), operands, rule)
