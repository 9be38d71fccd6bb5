"""Reducing the gradients of scanned layers inside their loop.

A scan's stacked gradients exist only when it ends, too late to overlap with anything. So the loop
is rewritten to reduce each layer's gradient by itself. A collective cannot last from one round of a
loop into the next, so on GPUs the loop is *pipelined*: each round sends the gradient of the round
before, beside its own compute. The first round, which has nothing to send, runs before the loop.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._jaxpr import primitives
from dpjax._jaxpr.control_flow import rebuild, scan_operands
from dpjax._jaxpr.interpret import bind, interpret
from dpjax._jaxpr.primitives import Trait, has
from dpjax._schedule.order import scheduled

Arrays = dict[int, jax.Array]
"""Arrays by the number of the program's result."""
Layer = Callable[[list[Any], Arrays], tuple[list[Any], Arrays]]
"""One round of a scan, which also gives the gradients to be reduced."""


class Stacks(NamedTuple):
    """The gradients that one scan stacks."""

    results: dict[int, int]
    """Each gradient's place among the scan's results."""
    dtypes: dict[int, Any]
    """The dtype that one layer of each gradient can be held in, before and after its reduction."""
    reduce: Callable[[Arrays], Arrays]
    """Reduces one layer of all these gradients."""


def run_with_layers(
    jaxpr: Any, args: Sequence[Any], scans: Mapping[int, Stacks], earlier: Arrays, pipeline: bool
) -> list[Any]:
    """The program's results, with `earlier` added to them.

    `scans` goes by the numbers in `Origin.stack`. Their stacks are reduced after that addition.
    """
    numbers, reduced = itertools.count(), {}

    def rule(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        if has(eqn, Trait.PLAIN_CALL) and scans:
            return interpret(primitives.callee(eqn), args, rule)
        if not (stacks := eqn.primitive is lax.scan_p and scans.get(next(numbers))):
            return bind(eqn, args)
        own, dtypes = stacks.results, stacks.dtypes

        def layer(operands: list[Any], before: Arrays) -> tuple[list[Any], Arrays]:
            results = interpret(eqn.params["jaxpr"], operands, bind)
            sums = {i: before[i] + results[n] if before else results[n] for i, n in own.items()}
            return results, {i: x.astype(dtypes[i]) for i, x in sums.items()}

        def reduce(sums: Arrays) -> Arrays:
            return {i: x.astype(dtypes[i]) for i, x in stacks.reduce(sums).items()}

        def at_once(_: int, operands: list[Any], before: Arrays) -> tuple[list[Any], Arrays]:
            results, sums = layer(operands, before)
            return results, reduce(sums)

        before = {i: earlier[i] for i in own if i in earlier}
        if pipeline:
            results, totals = _pipelined(eqn, args, layer, before, reduce)
        else:
            results, totals = rebuild(eqn, args, at_once, before)
        reduced.update(totals)
        return results

    results = interpret(jaxpr, args, rule)
    return [
        reduced[i].astype(x.dtype) if i in reduced else earlier[i] + x if i in earlier else x
        for i, x in enumerate(results)
    ]


def _pipelined(
    eqn: core.JaxprEqn, args: list[Any], layer: Layer, before: Arrays, reduce: Callable[..., Arrays]
) -> tuple[list[Any], Arrays]:
    consts, first, stacks = scan_operands(eqn, args)
    length, reverse = eqn.params["length"], eqn.params["reverse"]

    def compute(carry: list[Any], index: Any) -> tuple[list[Any], list[Any], Arrays]:
        # The stacks are indexed here: leaving out the first round's part would copy them.
        xs, earlier = jax.tree.map(
            lambda x: lax.dynamic_index_in_dim(x, index, 0, False, allow_negative_indices=False),
            (stacks, before),
        )
        results, sums = layer([*consts, *carry, *xs], earlier)
        return results[: len(carry)], results[len(carry) :], sums

    def stored(stacks: Any, layers: Any, index: Any) -> Any:
        put = functools.partial(lax.dynamic_update_index_in_dim, allow_negative_indices=False)
        return jax.tree.map(lambda stack, x: put(stack, x, index, 0), stacks, layers)

    def body(state: tuple[Any, ...], _: None) -> Any:
        index, carry, unsent, ys, totals = state
        (carry, y, sums), total = scheduled(
            lambda: (compute(carry, index), reduce(unsent)), in_loop=True
        )
        ys, totals = stored(ys, y, index), stored(totals, total, index - step)
        return (index + step, carry, sums, ys, totals), None

    start, end, step = (length - 1, 0, -1) if reverse else (0, length - 1, 1)
    carry, y, unsent = compute(first, start)
    # Whole stacks are carried and written in place. Joining a layer to the rest would copy them.
    ys, totals = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(length, *x.shape)), (y, unsent))
    state = start + step, carry, unsent, stored(ys, y, start), totals
    state, _ = lax.scan(body, state, length=length - 1, unroll=eqn.params["unroll"])
    _, carry, unsent, ys, totals = state
    return [*carry, *ys], stored(totals, reduce(unsent), end)
