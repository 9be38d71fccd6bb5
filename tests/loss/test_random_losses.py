"""Losses composed at random are exact, or refused with `accumulate`, and never wrong."""

import collections
import os
import secrets
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from jax import lax

import dpjax
from tests.loss.test_backward_rules import identity_with
from tests.loss.test_kernels import callback, centred_features, centred_rows, pallas, with_gradient
from tests.oracle import assert_close, mesh_of, normal

WIDTH = 3
LOSSES = int(os.environ.get("RANDOM_LOSSES", "60"))
SEED = int(os.environ.get("RANDOM_SEED") or secrets.randbits(32))
KEY = jax.random.key(1)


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
    lambda w, x: lax.map(lambda row: jnp.sin(row @ w), x, batch_size=2),
    lambda w, x: jnp.einsum("bd,dh,hf->bf", x, w, w.T),
    _time_major,
    _halves,
    _recurrent,
    _counted_down,
    lambda w, x: x * jax.random.uniform(KEY, x.shape),
    lambda w, x: (x.T * jax.random.bernoulli(KEY, 0.7, x.T.shape)).T,
    lambda w, x: (
        x + jax.vmap(lambda k: jax.random.normal(k, (WIDTH,)))(jax.random.split(KEY, len(x)))
    ),
    lambda w, x: jax.vmap(with_gradient(pallas(centred_features)))(x),
    lambda w, x: dpjax.rowwise(with_gradient(callback(centred_features)))(x),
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
    lambda w, x: x * jax.random.gamma(KEY, 2.0, x.shape) / 2,
    lambda w, x: x + jax.random.poisson(KEY, 1.0, (len(x), 1)) / 4,
    lambda w, x: x + jax.random.permutation(KEY, x),
    lambda w, x: x * jax.random.normal(KEY, (2 * len(x), WIDTH))[len(x) :],
    lambda w, x: x * jax.random.normal(KEY, (len(x) + 1, WIDTH))[1:],
    lambda w, x: jnp.sqrt(((x[:, None] - x) ** 2).sum(-1) + 0.01 + jnp.eye(len(x))) @ x / len(x),
    lambda w, x: jnp.tanh(x[:, None] - 2 * x).mean(1),
    lambda w, x: x + with_gradient(callback(centred_rows))(x),
    lambda w, x: x + with_gradient(pallas(centred_rows))(x),
    lambda w, x: (x - x.mean(0)) / (1 + x.var(0)) if len(x) > 1 else x,
    lambda w, x: jnp.sin(x) if len(x) % 2 else jnp.cos(x),
    lambda w, x: x * (2.0 if len(x) in (1, 6) else 0.5),
    lambda w, x: jnp.tanh(x) ** min(len(x), 3),
    lambda w, x: jnp.cumsum(x[:, ::-1] if len(x) == 3 else x, int(len(x) > 4)) / 4,
    lambda w, x: jnp.stack([row @ w for row in x]),
    lambda w, x: lax.map(lambda row: jnp.sin(row @ w / len(x)), x, batch_size=2),
    lambda w, x: x * jax.nn.logsumexp(x @ jnp.sin(x).T, 0)[:, None] / 4,
    lambda w, x: x + jnp.take_along_axis(x @ jnp.sin(x).T, x.argmax(1)[None] % len(x), 0).T,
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
    lambda w, x, m: lax.scan(lambda c, row: (c + jnp.sin(row @ w[0]) / 4, 0), 1.0, x)[0],
]
OTHER_ENDS = [
    lambda w, x, m: x.var(),
    lambda w, x, m: x.sum() / (-(-len(x) // 4) * 4),
    lambda w, x, m: x.sum() / max(len(x), 4),
    lambda w, x, m: x.sum() / jnp.prod(jnp.array(x.shape)),
    lambda w, x, m: x.mean() if len(x) > 2 else x.sum(),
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


@pytest.mark.slow
def test_never_wrong(record_property):
    """Each run has a new seed. RANDOM_SEED repeats one, and RANDOM_LOSSES sets their number."""
    outcomes = collections.Counter()

    @seed(SEED)
    @settings(
        max_examples=LOSSES,
        derandomize=False,
        phases=[Phase.generate],  # Each loss compiles twice, so shrinking would take too long.
        suppress_health_check=list(HealthCheck),
    )
    @given(
        st.tuples(
            pieces(BY_ROW, COUPLING, 3),
            pieces(REDUCTIONS, OTHER_ENDS, 2),
            numbers(JOINS),
            st.sampled_from([13, 12, 6, 3, 2, 1]),
            st.booleans(),
            st.sampled_from([3, 4, 1]),
            st.sampled_from([1, 1, 2]),
        )
    )
    def run(choices):
        outcomes[check(*choices)] += 1
        if outcomes.total() % 100 == 0:
            jax.clear_caches()  # Or a long run reaches the system's limit on mapped memory.

    try:
        run()
    finally:
        record_property("summary", f"Random losses with RANDOM_SEED={SEED}: {dict(outcomes)}")


def test_a_maximum_keeps_its_gradient_however_xla_fuses_its_operand():
    assert (
        check([(False, 10, 0), (False, 2, 0), (False, 2, 0)], [(False, 2, 0)], 0, 2, False, 1, 1)
        == "exact"
    )


def check(layers, ends, join, rows, after_a_full_batch, devices, accumulate):
    def loss_fn(w, batch):
        x = batch["x"] * w[2]
        for unusual, number, wrapper in layers:
            x = WRAPPERS[wrapper]((COUPLING if unusual else BY_ROW)[number])(w, x)
        first, *others = (
            WRAPPERS[wrapper]((OTHER_ENDS if unusual else REDUCTIONS)[number])(w, x, batch["mask"])
            for unusual, number, wrapper in ends
        )
        return JOINS[join](first, *others) if others else first

    def batch_of(rows):
        return {"x": normal(1, rows, WIDTH), "mask": normal(2, rows, WIDTH) > 0}

    w, mesh = normal(0, WIDTH, WIDTH) / 2, mesh_of(devices)
    expected = jax.jit(jax.value_and_grad(loss_fn))(w, batch_of(rows))
    if not all(np.isfinite(x).all() for x in expected):
        return "not finite on one device"
    fn = dpjax.value_and_grad(loss_fn, mesh=mesh, accumulate=accumulate)
    couples = any(unusual for unusual, *_ in layers + ends)
    # As docs/losses.md says, row numbers count as coupling where they enter a cond or a scan.
    couples |= any(
        BY_ROW[n] is _picked_with_numpy and wrap in (4, 5) for odd, n, wrap in layers if not odd
    )
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", UserWarning)
        try:
            if after_a_full_batch:  # Its program is only traced, and is then there to be reused.
                jax.eval_shape(lambda: fn(w, batch_of(16)))
            output, grad = fn(
                w, dpjax.shard(batch_of(rows), size=16 if after_a_full_batch else None, mesh=mesh)
            )
        except ValueError as error:
            assert couples and accumulate > 1, error
            assert "accumulate" in str(error) and "global_batch=False" in str(error)
            return "refused"
    said = [str(warning.message) for warning in seen if warning.category is UserWarning]
    assert couples or not said, "a false alarm"
    assert not any("could not be rewritten" in text for text in said)
    scale = max(1, *(float(abs(x).max()) for x in expected))
    assert_close((output.loss, grad), expected, 3e-5 * scale)
    return "exact under plain jit" if any("plain jit" in text for text in said) else "exact"
