"""Losses composed at random are exact, warned of or refused, and never wrong in silence."""

import os
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import dpjax
from tests.loss.test_backward_rules import identity_with
from tests.oracle import assert_close, mesh_of, normal

WIDTH = 3


def _time_major(w, x):
    flat = jnp.stack([x, jnp.sin(x)]).reshape(-1, WIDTH)
    return jnp.tanh(flat @ w).reshape(2, len(x), WIDTH).sum(0)


def _halves(w, x):
    first, second = jnp.split(jnp.concatenate([x, jnp.cos(x)]) @ w, 2)
    return first * second


def _recurrent(w, x):
    def cell(h, column):
        h = jnp.tanh(h * w[0, 0] + column)
        return h, h

    return lax.scan(cell, jnp.zeros(len(x)), x.T)[1].T


def _picked_with_numpy(w, x):
    return x * x[np.arange(len(x)), x.argmin(1)][:, None]


def _counted_down(w, x):
    def one(row):
        return lax.while_loop(lambda y: abs(y).sum() > 1, lambda y: y / 2, row)

    return x + jax.vmap(one)(lax.stop_gradient(x))


# Each takes and returns [rows, WIDTH].
BY_ROW = [
    lambda w, x: jnp.tanh(x @ w),
    lambda w, x: (w.T @ x.T).T,
    lambda w, x: jax.nn.softmax(x) + x.mean(1, keepdims=True),
    lambda w, x: jnp.sin(x.ravel()).reshape(x.shape),
    lambda w, x: jnp.sin(x.T.ravel()).reshape(WIDTH, -1).T,
    lambda w, x: jnp.repeat(x, 2, 0).reshape(-1, 2, WIDTH).prod(1),
    lambda w, x: jnp.tile(x, (2, 1))[len(x) :],
    lambda w, x: jnp.cumsum(jnp.sort(x, 1)[:, ::-1], 1),
    lambda w, x: x.at[jnp.arange(len(x)), x.argmax(1)].multiply(1, unique_indices=True) + w[0],
    _picked_with_numpy,
    lambda w, x: x + w[x.argmax(1)],
    lambda w, x: lax.dynamic_update_slice_in_dim(x, jnp.sin(x[:, :1]), w[0].argmax(), 1),
    lambda w, x: jnp.pad(x, ((0, 0), (1, 0)))[:, :-1] + x,
    lambda w, x: jax.vmap(lambda row: lax.cond(row[0] > 0, jnp.sin, jnp.cos, row))(x),
    lambda w, x: lax.map(lambda row: row * (row @ w[0]), x),
    lambda w, x: identity_with(lambda g: jnp.clip(g, -0.05, 0.05))(x),
    lambda w, x: (jnp.tile(x, (2, 1)).T * jnp.r_[jnp.ones(len(x)), jnp.zeros(len(x))]).T[: len(x)],
    lambda w, x: (x.T.ravel() * jnp.repeat(jnp.arange(1.0, 4), len(x))).reshape(WIDTH, -1).T / 2,
    _time_major,
    _halves,
    _recurrent,
    _counted_down,
]
COUPLING = [
    lambda w, x: x - x.mean(0),
    lambda w, x: x / (1 + abs(x).max()),
    lambda w, x: x / len(x) * 4,
    lambda w, x: x + jnp.arange(len(x))[:, None] / 8,
    lambda w, x: x + jnp.linspace(0, 1, len(x))[:, None],
    lambda w, x: x + np.sqrt(np.arange(len(x)))[:, None] / 4,
    lambda w, x: jnp.sin(x.T.ravel() + jnp.arange(x.size)).reshape(WIDTH, -1).T,
    lambda w, x: x + jnp.roll(x, 1, 0),
    lambda w, x: x * x[::-1],
    lambda w, x: x - x[0],
    lambda w, x: jnp.cumsum(x, 0) / 4,
    lambda w, x: jnp.sort(x, 0) + x / 3,
    lambda w, x: jax.nn.softmax(x @ x.T) @ x,
    lambda w, x: jax.nn.softmax(x @ jnp.sin(x).T, 0) @ x,
    lambda w, x: x * jnp.diag(jnp.cos(x @ x.T).T)[:, None],
    lambda w, x: x.reshape(WIDTH, -1).T + x,
    lambda w, x: jnp.concatenate([w[:1], x[:-1]]) + x,
    lambda w, x: x + jax.ops.segment_sum(x, x.argmax(1), WIDTH)[x.argmax(1)] / 4,
    lambda w, x: lax.scan(lambda h, row: (h / 2 + row,) * 2, w[0], x)[1],
    lambda w, x: lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x),
    lambda w, x: x * jax.random.uniform(jax.random.key(0), x.shape),
    lambda w, x: identity_with(lambda g: g - g.mean(0))(x),
]
# Each takes [rows, WIDTH], and returns a scalar.
REDUCTIONS = [
    lambda w, x, m: x.mean(),
    lambda w, x, m: x.sum() / 8,
    lambda w, x, m: x.max(),
    lambda w, x, m: x.T.ravel().min(),
    lambda w, x, m: (x * m).sum() / (1 + m.sum()),
    lambda w, x, m: jnp.sin(x.mean(0)) @ w[1],
    lambda w, x, m: jnp.sin(x.T @ x / len(x)).sum(),
    lambda w, x, m: jnp.cos(w.at[x.argmax(1)].add(x / 4)).sum(),
    lambda w, x, m: lax.scan(lambda c, column: (c + jnp.sin(column.mean()), 0), 0.0, x.T)[0],
    lambda w, x, m: (w**2).mean(),
]
OTHER_ENDS = [
    lambda w, x, m: x.var(),
    lambda w, x, m: x.sum() / (-(-len(x) // 4) * 4),
    lambda w, x, m: jax.nn.logsumexp(x),
    lambda w, x, m: jnp.median(x[:, 0]),
    lambda w, x, m: jnp.prod(1 + x / 16),
    lambda w, x, m: x.mean() * np.log(1 + len(x)),
]
WRAPPERS = [
    lambda fn: fn,
    lambda fn: fn,
    jax.jit,
    jax.checkpoint,
    lambda fn: lambda w, *rest: lax.cond(w[0, 0] < 9, fn, lambda *args: -fn(*args), w, *rest),
    lambda fn: lambda w, *rest: lax.map(lambda w: fn(w, *rest), jnp.stack([w, w.T])).mean(0),
    lambda fn: lambda w, *rest: jax.vmap(lambda w: fn(w, *rest))(jnp.stack([w, w.T])).mean(0),
]
JOINS = [jnp.add, jnp.multiply, lambda a, b: a / (1 + b**2), jnp.logaddexp]


def numbers(items):
    return st.integers(0, len(items) - 1)


def pieces(usual, unusual, most):
    """Lists of (is it unusual, its number, its wrapper), three in four of them usual."""
    one = st.tuples(st.just(False), numbers(usual), numbers(WRAPPERS))
    other = st.tuples(st.just(True), numbers(unusual), numbers(WRAPPERS))
    piece = st.integers(0, 3).flatmap(lambda n: other if n == 3 else one)
    return st.lists(piece, min_size=1, max_size=most)


@pytest.mark.newest
@settings(max_examples=int(os.environ.get("RANDOM_LOSSES", "40")))
@given(
    pieces(BY_ROW, COUPLING, 3),
    pieces(REDUCTIONS, OTHER_ENDS, 2),
    numbers(JOINS),
    st.sampled_from([13, 12, 6, 3, 2, 1]),
    st.sampled_from([3, 4, 1]),
    st.sampled_from([1, 1, 2]),
    st.sampled_from([None, True]),
)
def test_never_wrong_in_silence(layers, ends, join, rows, devices, accumulate, global_batch):
    def loss_fn(w, batch):
        x = batch["x"] * w[2]
        for unusual, number, wrapper in layers:
            x = WRAPPERS[wrapper]((COUPLING if unusual else BY_ROW)[number])(w, x)
        first, *others = (
            WRAPPERS[wrapper]((OTHER_ENDS if unusual else REDUCTIONS)[number])(w, x, batch["mask"])
            for unusual, number, wrapper in ends
        )
        return JOINS[join](first, *others) if others else first

    w, batch = normal(0, WIDTH, WIDTH) / 2, {"x": normal(1, rows, WIDTH)}
    batch["mask"] = normal(2, rows, WIDTH) > 0
    expected = jax.jit(jax.value_and_grad(loss_fn))(w, batch)
    options = {"accumulate": accumulate, "global_batch": global_batch}
    fn = dpjax.value_and_grad(loss_fn, mesh=mesh_of(devices), **options)
    couples = any(unusual for unusual, *_ in layers + ends)
    # As docs/losses.md says, row numbers count as coupling where they enter a cond or a scan.
    couples |= any(BY_ROW[n] is _picked_with_numpy and wrap in (4, 5) for _, n, wrap in layers)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", UserWarning)
        try:
            output, grad = fn(w, batch)
        except ValueError as error:
            assert couples and global_batch and accumulate > 1 and "accumulate" in str(error)
            return
    said = [str(warning.message) for warning in seen if warning.category is UserWarning]
    assert couples or not said, "a false alarm"
    if global_batch or not said:
        scale = max(1, *(float(abs(x).max()) for x in expected))
        assert_close((output.loss, grad), expected, 3e-5 * scale)
