"""Running any optimizer on one shard of each array, as in ZeRO.

Calling the optimizer on shards would break its masks, norms and factored statistics. So it is
traced on whole arrays, and the trace is run on shards by the table of rules. A reduction over a
split axis gives a partial sum, which is all-reduced once it is needed. An operation without a
strategy all-gathers its operands first, which keeps every optimizer exact. Work on whole matrices
is shared out among owners (`owners.py`), and that holds for a replicated state too.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._collectives.all_reduce import all_reduce
from dpjax._collectives.cost_model import BucketLimits
from dpjax._collectives.groups import Groups
from dpjax._collectives.shards import (
    Shard,
    all_gather_shards,
    is_shard,
    own_shard,
    padded_with,
    whole_shapes,
)
from dpjax._core.placement import (
    FLATTENED,
    REPLICATED,
    Partial,
    Placement,
    ShardingRule,
    Split,
    axis_of,
    split_along,
)
from dpjax._core.topology import AXIS, Link
from dpjax._core.trees import Path, PyTree, by_path
from dpjax._jaxpr.atoms import is_kind, open_jaxpr, shape_of
from dpjax._jaxpr.control_flow import Reports, bodies, rebuild
from dpjax._jaxpr.interpret import bind, evaluate, interpret, read
from dpjax._jaxpr.primitives import Trait, axis_labels, callee, communicates, has
from dpjax._jaxpr.programs import Program, flattened
from dpjax._partition import strategies
from dpjax._partition.reshard import neutral, reshard
from dpjax._partition.shards.matrix_work import in_levels, matrix_flops
from dpjax._partition.shards.owners import run_on_owners
from dpjax._runtime.compat import has_side_effects

ApplyGradients = Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]
"""(grads, params, opt_state) -> (params, opt_state)."""


def update_on_shards(
    apply: ApplyGradients,
    link: Link,
    rule: ShardingRule | None,
    limits: BucketLimits,
    tables: Collection[Path],
) -> ApplyGradients:
    """`apply`, for trees whose leaves may be `Shard`s. Each result is placed as it was before.

    Without a `rule`, the whole state is replicated.
    """

    def run(grads: PyTree, params: PyTree, opt_state: PyTree) -> tuple[PyTree, PyTree]:
        args = grads, params, opt_state
        # A lazy update shows the optimizer some rows of a table as if they were all.
        lengths = {x.shape[0] for path, x in by_path(params, is_shard).items() if path in tables}
        own = rule and dataclasses.replace(rule, table_lengths=rule.table_lengths | lengths)
        scope = _Scope(link, own, limits)
        jaxpr = jax.make_jaxpr(apply)(*(whole_shapes(args) if rule else args))
        results = scope.run(jaxpr, jax.tree.leaves(args, is_shard))
        old, structure = jax.tree.flatten((params, opt_state), is_shard)
        count = len(jax.tree.leaves(params, is_shard))
        new_state = scope.placed_like(results[count:], old[count:])
        return structure.unflatten(scope.placed_like(results[:count], old[:count]) + new_state)

    return run


@dataclasses.dataclass(eq=False)
class _Term:
    """This device's term of a `Partial` value, and the total once it has been all-reduced."""

    value: jax.Array
    op: str
    total: jax.Array | None = None


def _placement(x: Any) -> Placement:
    if isinstance(x, _Term):
        return Partial(x.op)
    return split_along(x.dim) if is_shard(x) else REPLICATED


def _is_open_sum(x: Any) -> bool:
    return isinstance(x, _Term) and x.op == "sum" and x.total is None


class _Scope:
    """Evaluates jaxprs whose values are arrays, `Shard`s or `_Term`s. It is their `Peers` too."""

    def __init__(self, link: Link, sharding: ShardingRule | None, limits: BucketLimits) -> None:
        self.link, self.sharding, self.limits = link, sharding, limits
        self.groups = Groups(sharding.shards if sharding else link.devices)
        self._terms: list[_Term] = []
        self._gathered: dict[int, tuple[Shard, jax.Array]] = {}
        """The gathered arrays, by the shard's id.

        The shard is kept, so that no other object gets its id.
        """

    def run(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        inner = open_jaxpr(jaxpr)
        # Levels change the order of the equations, which prints would show.
        if any(map(has_side_effects, inner.eqns)) or not any(map(matrix_flops, inner.eqns)):
            return interpret(jaxpr, args, self._equation)
        program = Program([*inner.constvars, *inner.invars], inner.eqns, inner.outvars)
        program = flattened(program, lambda eqn: callee(eqn) is not None and not communicates(eqn))
        values = dict(zip(program.invars, [*getattr(jaxpr, "consts", ()), *args], strict=True))

        def whole(x: Any) -> jax.Array:
            return self._placed([x], [REPLICATED])[0]

        shards = self.sharding.shards if self.sharding else None
        for before, regions in in_levels(program):
            evaluate(before, values, self._equation)
            given = [(x, self._totalled(read(values, x.invars))) for x in regions if x.outvars]
            values |= run_on_owners(given, self.link, shards, whole)
            for region, _ in given:
                if region.outvars[0] not in values:  # Owners would not have paid.
                    evaluate(region.eqns, values, self._equation)
        return read(values, program.outvars)

    def _totalled(self, values: Sequence[Any]) -> list[Any]:
        """`values`, with the totals of those that are `Partial`."""
        return self._placed(values, [_placement(x) if is_shard(x) else REPLICATED for x in values])

    def placed_like(self, values: Sequence[Any], old: Sequence[Any]) -> list[Any]:
        """`values` placed as the `old` ones are, with zeros in any padding."""
        return [
            Shard(padded_with(x, 0, self.groups), x.shape, x.dim) if is_shard(x) else x
            for x in self._placed(values, list(map(_placement, old)))
        ]

    def _placed(self, values: Sequence[Any], new: Sequence[Placement]) -> list[Any]:
        return reshard(values, list(map(_placement, values)), new, self)

    def _local(self, values: Sequence[Any], new: Sequence[Placement]) -> list[Any]:
        """The arrays that this device has of `values`, in their `new` placements."""
        return [x.data if is_shard(x) else x for x in self._placed(values, new)]

    def _term(self, value: jax.Array, op: str) -> _Term:
        self._terms.append(_Term(value, op))
        return self._terms[-1]

    def _as_term(self, x: Any) -> jax.Array:
        """What this device adds, so that the sum over all is `x`."""
        if _is_open_sum(x):
            return x.value
        return self._placed(self._placed([x], [REPLICATED]), [Partial()])[0]

    def _equation(self, eqn: core.JaxprEqn, args: list[Any]) -> Sequence[Any]:
        may_hold_regions = eqn.primitive is lax.cond_p and matrix_flops(eqn)
        if not (may_hold_regions or any(isinstance(x, Shard | _Term) for x in args)):
            return bind(eqn, args)
        # Code with collectives, such as the loss in a line search, has values that differ by
        # device. With those, each device would compute its shard of another array.
        results = self._on_shards(eqn, args) if eqn.outvars and not communicates(eqn) else None
        return results or bind(eqn, self._local(args, [REPLICATED] * len(args)))

    def _on_shards(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any] | None:
        """The equation's results, or None if it needs whole operands."""
        if (inner := callee(eqn)) is not None:
            return self.run(inner, args)
        if eqn.primitive is lax.cond_p:
            return self._cond(eqn, args)
        if any(map(_is_open_sum, args)) and _keeps_partial_sums(eqn):
            return [self._term(bind(eqn, list(map(self._as_term, args)))[0], "sum")]
        if any(is_shard(x) and x.dim is None for x in args):
            return self._on_flattened(eqn, args)
        splits = [Split(x.dim) if is_shard(x) else None for x in args]
        if (strategy := strategies.for_shards(eqn, splits, self.groups.size)) is None:
            return None
        operands = self._local(args, [split or REPLICATED for split in strategy.operands])
        results = bind(strategies.on_shards(eqn, strategy, self.groups.size), operands)
        if strategy.op:
            return [self._term(results[0], strategy.op)]
        placed = zip(results, eqn.outvars, filter(None, strategy.results), strict=True)
        return [Shard(x, shape_of(v), split.axis) for x, v, split in placed]

    def _on_flattened(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any] | None:
        """The equation's results on flattened shards, or None if it needs whole operands.

        Such shards have lost their axes, so only elementwise operations and reductions to a scalar
        can run on them.
        """
        shape, labels = shape_of(eqn.outvars[0]), axis_labels(eqn)
        if has(eqn, Trait.REDUCES) and labels and labels.op and shape == ():
            own = padded_with(args[0], neutral(labels.op, args[0].data.dtype), self.groups)
            return [self._term(getattr(jnp, labels.op)(own), labels.op)]
        fits = [is_shard(x) and (x.shape, x.dim) == (shape, None) for x in args]
        if not (has(eqn, Trait.ELEMENTWISE) and any(fits)):
            return None
        args = self._placed(args, [FLATTENED if own else REPLICATED for own in fits])
        args = [x if is_shard(x) or not jnp.ndim(x) else jnp.broadcast_to(x, shape) for x in args]
        wanted = [FLATTENED if shape_of(v) else REPLICATED for v in eqn.invars]
        return [Shard(bind(eqn, self._local(args, wanted))[0], shape)]

    def _cond(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        # All branches must place their results alike, so they do it as the state would be placed.
        wanted: list[Any] = [
            self.sharding(v.aval) if self.sharding else REPLICATED for v in eqn.outvars
        ]

        def branch(i: int, operands: list[Any], _: None) -> tuple[list[Any], Reports]:
            inner = _Scope(self.link, self.sharding, self.limits)  # Its values must not leak.
            return inner._placed(inner.run(bodies(eqn)[i], operands), wanted), {}

        return rebuild(eqn, self._totalled(args), branch)[0]

    def all_gather(self, values: list[Shard], _: list[Any]) -> list[jax.Array]:
        new = {id(x): x for x in values if id(x) not in self._gathered}
        for key, whole in all_gather_shards(new, self.groups, self.limits).items():
            self._gathered[key] = new[key], whole
        return [self._gathered[id(x)][1] for x in values]

    def all_reduce(self, values: list[_Term], _: list[Any]) -> list[Any]:
        """The totals of `values`.

        All open terms of one `op` share a collective, whether they are needed yet or not.
        """
        op: Any
        for op in sorted({x.op for x in values if x.total is None}):
            due = [x for x in self._terms if x.op == op and x.total is None]
            terms = [x.value for x in due]
            # It spans all groups, so that they get the same bits. Only the first adds to a sum.
            if op == "sum" and len(self.groups.grid) > 1:
                in_first_group = lax.axis_index(AXIS) < self.groups.size
                terms = [jnp.where(in_first_group, x, jnp.zeros_like(x)) for x in terms]
            for term, total in zip(due, all_reduce(terms, AXIS, op), strict=True):
                term.total = total
        return [x.total for x in values]

    def own_shard(self, whole: Any, placement: Any) -> Shard:
        return own_shard(jnp.asarray(whole), axis_of(placement), self.groups)

    def is_first(self) -> jax.Array:
        return self.groups.place() == 0


def _keeps_partial_sums(eqn: core.JaxprEqn) -> bool:
    """Whether the operation adds or casts scalars, as a global norm does on the way to its root."""
    is_cast = eqn.primitive is lax.convert_element_type_p and is_kind(eqn.outvars[0], jnp.inexact)
    return (is_cast or eqn.primitive is lax.add_p) and shape_of(eqn.outvars[0]) == ()
