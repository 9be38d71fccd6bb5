"""Gradient accumulation: adding up a function's results over micro-batches.

Only sums are accumulated, and they are divided once at the end. A mean of means would be wrong
whenever micro-batches differ in their numbers of rows or tokens.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from dpjax._core.trees import PyTree

Accumulated = tuple[PyTree, PyTree, PyTree]
"""What is added, what is concatenated along its first axis, and the state for the next round."""


def accumulate(
    fn: Callable[[PyTree, PyTree], Accumulated],
    state: PyTree,
    micro_batches: PyTree,
    last: Callable[[PyTree, PyTree, PyTree], Accumulated] | None = None,
    adding: Callable[[PyTree, PyTree, PyTree], Accumulated] | None = None,
) -> Accumulated:
    """Runs `fn(state, micro_batch)` in a loop over the first axis of `micro_batches`.

    Nothing can read a sum before the loop ends. So to overlap communication with the last backward
    pass, `last(sums, state, micro_batch)` may take the last round's place, after the loop. It adds
    its own results to `sums`, which are None if there was no other round. `adding` may do the same
    for the rounds in the loop.
    """
    count = len(jax.tree.leaves(micro_batches)[0])
    rounds = count if last is None else count - 1
    final = jax.tree.map(lambda x: x[-1], micro_batches)
    if last and not rounds:
        return last(None, state, final)

    def add(carry: tuple[PyTree, PyTree], micro_batch: PyTree) -> tuple[PyTree, PyTree]:
        if adding:
            sums, stacked, state = adding(*carry, micro_batch)
            return (sums, state), stacked
        added, stacked, state = fn(carry[1], micro_batch)
        return (jax.tree.map(jnp.add, carry[0], added), state), stacked

    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(fn, state, final)[0])
    looped = jax.tree.map(lambda x: x[:rounds], micro_batches)
    (sums, state), stacked = lax.scan(add, (zeros, state), looped)
    stacked = jax.tree.map(lambda x: lax.collapse(x, 0, 2), stacked)
    if last:
        # XLA would run this forward pass before the loop's last backward pass, and hold the
        # activations of two micro-batches.
        sums, final = lax.optimization_barrier((sums, final))
        sums, more, state = last(sums, state, final)
        stacked = jax.tree.map(lambda *parts: jnp.concatenate(parts), stacked, more)
    return sums, stacked, state
