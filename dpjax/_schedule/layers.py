"""Reducing the gradients of scanned layers inside their loop.

A scan's stacked gradients exist only when it ends, too late to overlap with anything. So the loop
is rewritten to reduce each layer's gradient by itself. A collective cannot last from one round of a
loop into the next, so on GPUs the loop is *pipelined*: each round sends the gradient of the round
before, beside its own compute. The first round, which has nothing to send, runs before the loop.

An earlier micro-batch reduces nothing. Its loop adds each layer's gradient to the sums in place,
which saves writing and reading a second stack.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._core.topology import Link
from dpjax._execute.xla_options import SHARDED_LAYERS
from dpjax._jaxpr import primitives
from dpjax._jaxpr.atoms import variables
from dpjax._jaxpr.control_flow import Reports, rebuild, scan_operands
from dpjax._jaxpr.interpret import bind, interpret
from dpjax._jaxpr.primitives import Trait, has, with_nested
from dpjax._jaxpr.programs import Program, flattened
from dpjax._runtime.compat import has_side_effects, scan_layout
from dpjax._schedule.order import scheduled, sums_at_use

Arrays = dict[int, jax.Array]
"""Arrays by the number of the program's result."""
Layer = Callable[[list[Any], Arrays], tuple[list[Any], Arrays]]
"""One round of a scan, which also gives the gradients to be reduced."""


class Stacks(NamedTuple):
    """The gradients that one scan stacks."""

    results: dict[int, int]
    """Each gradient's place among the scan's results."""
    dtypes: dict[int, Any]
    """The dtype that one layer of each gradient can be held in, until it is reduced."""
    reduce: Callable[[Arrays], Arrays] | None = None
    """Reduces one layer of all these gradients, to whole arrays or to shards."""


def run_with_layers(
    jaxpr: Any,
    args: Sequence[Any],
    scans: Mapping[int, Stacks],
    earlier: Arrays,
    link: Link | None,
) -> list[Any]:
    """The program's results, with `earlier` added to them.

    `scans` goes by the numbers in `Origin.stack`. Their stacks are reduced after that addition.
    With a `link`, the collectives inside loops are scheduled for it.
    """
    numbers, reduced = itertools.count(), {}

    def rule(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        if has(eqn, Trait.PLAIN_CALL) and (scans or link):
            return interpret(primitives.callee(eqn), args, rule)
        if not (stacks := eqn.primitive is lax.scan_p and scans.get(next(numbers))):
            exchanges = (sums_at_use(own, lax.all_to_all_p) for own in with_nested(eqn))
            if link and eqn.primitive is lax.scan_p and any(exchanges):
                return bind(eqn, [], lambda: _sharded_layers(eqn, args, link))
            return bind(eqn, args)
        own, dtypes = stacks.results, stacks.dtypes

        def layer(operands: list[Any], before: Arrays) -> tuple[list[Any], Arrays]:
            results = interpret(eqn.params["jaxpr"], operands, bind)
            sums = {i: before[i] + results[n] if before else results[n] for i, n in own.items()}
            return results, {i: x.astype(dtypes[i]) for i, x in sums.items()}

        before = {i: earlier[i] for i in own if i in earlier}
        if (reduce := stacks.reduce) is None:
            results, totals = _in_place(eqn, args, layer, before)
            reduced.update(totals)
            return results

        def at_once(_: int, operands: list[Any], before: Arrays) -> tuple[list[Any], Arrays]:
            results, sums = layer(operands, before)
            return results, reduce(sums)

        if link:
            results, totals = _pipelined(eqn, args, layer, before, reduce, link)
        else:
            results, totals = rebuild(eqn, args, at_once, before)
        reduced.update(totals)
        return results

    results = interpret(jaxpr, args, rule)
    return [
        reduced[i].astype(x.dtype) if i in reduced else earlier[i] + x if i in earlier else x
        for i, x in enumerate(results)
    ]


@jax.named_scope(SHARDED_LAYERS)
def _sharded_layers(eqn: core.JaxprEqn, args: list[Any], link: Link) -> list[Any]:
    """A scan over sharded layers, whose rounds reduce their own gradients, a few at a time.

    Under hybrid sharding the sums across groups move into the next round, where XLA combines them.
    """
    body, carried = flattened(eqn.params["jaxpr"], primitives.is_plain_call), scan_layout(eqn)[1]
    head, tail, late = [], [], set[Any]()
    for own in body.eqns:
        if sums_at_use(own, lax.psum_p) or not late.isdisjoint(variables(own.invars)):
            tail.append(own)
            late.update(own.outvars)
        else:
            head.append(own)
    places = [i for i, v in enumerate(body.outvars) if late.intersection(variables([v]))]
    # A carried result is needed by the next round, as where a loop indexes the stack by itself.
    if min(places, default=-1) < carried or any(map(has_side_effects, tail)):

        def one_round(_: int, operands: list[Any], __: None) -> tuple[list[Any], Reports]:
            return scheduled(lambda: interpret(body, operands, bind), link, in_loop=True), {}

        return rebuild(eqn, args, one_round)[0]
    unsent = list(dict.fromkeys(v for x in tail for v in variables(x.invars) if v not in late))
    early = [v for i, v in enumerate(body.outvars) if i not in places]

    def layer(operands: list[Any], _: Arrays) -> tuple[list[Any], Arrays]:
        results = interpret(Program(body.invars, head, [*early, *unsent]), operands, bind)
        return results[: len(early)], dict(enumerate(results[len(early) :]))

    def reduce(given: Arrays) -> Arrays:
        program = Program(unsent, tail, [body.outvars[i] for i in places])
        return dict(zip(places, interpret(program, list(given.values()), bind), strict=True))

    results, totals = _pipelined(eqn, args, layer, {}, reduce, link)
    rest = iter(results)
    return [totals[i] if i in totals else next(rest) for i in range(len(body.outvars))]


def _layer_of(stacks: Any, index: Any) -> Any:
    take = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda stack: take(stack, index), stacks)


def _stored(stacks: Any, layers: Any, index: Any) -> Any:
    put = functools.partial(lax.dynamic_update_index_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda stack, x: put(stack, x, index, 0), stacks, layers)


def _in_place(
    eqn: core.JaxprEqn, args: list[Any], layer: Layer, before: Arrays
) -> tuple[list[Any], Arrays]:
    consts, first, stacks = scan_operands(eqn, args)

    def body(state: tuple[list[Any], Arrays], sliced: Any) -> Any:
        (carry, totals), (index, xs) = state, sliced
        results, sums = layer([*consts, *carry, *xs], _layer_of(totals, index))
        return (results[: len(carry)], _stored(totals, sums, index)), results[len(carry) :]

    options = {name: eqn.params[name] for name in ("reverse", "unroll")}
    indices = jnp.arange(eqn.params["length"])
    (carry, totals), ys = lax.scan(body, (first, before), (indices, stacks), **options)
    return [*carry, *ys], totals


def _pipelined(
    eqn: core.JaxprEqn,
    args: list[Any],
    layer: Layer,
    before: Arrays,
    reduce: Callable[..., Arrays],
    link: Link,
) -> tuple[list[Any], Arrays]:
    consts, first, stacks = scan_operands(eqn, args)
    length, reverse = eqn.params["length"], eqn.params["reverse"]

    def compute(carry: list[Any], index: Any) -> tuple[list[Any], list[Any], Arrays]:
        # The stacks are indexed here: leaving out the first round's part would copy them.
        xs, earlier = _layer_of((stacks, before), index)
        results, sums = layer([*consts, *carry, *xs], earlier)
        return results[: len(carry)], results[len(carry) :], sums

    def body(state: tuple[Any, ...], index: jax.Array) -> Any:
        carry, unsent, ys, totals = state
        (carry, y, sums), total = scheduled(
            lambda: (compute(carry, index), reduce(unsent)), link, in_loop=True
        )
        ys, totals = _stored(ys, y, index), _stored(totals, total, index - step)
        return (carry, sums, ys, totals), None

    start, end, step = (length - 1, 0, -1) if reverse else (0, length - 1, 1)
    carry, y, unsent = compute(first, start)
    total = jax.eval_shape(reduce, unsent)
    # Whole stacks are carried and written in place. Joining a layer to the rest would copy them.
    ys, totals = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), (y, total))
    state = carry, unsent, _stored(ys, y, start), totals
    # XLA gathers the next layer early only if its index follows from the loop's own counter.
    indices = start + step * (1 + jnp.arange(length - 1))
    (carry, unsent, ys, totals), _ = lax.scan(body, state, indices, unroll=eqn.params["unroll"])
    return [*carry, *ys], _stored(totals, reduce(unsent), end)
