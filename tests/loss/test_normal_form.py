"""Code whose trace changes with the number of rows, though it treats each row by itself."""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from equinox.internal import unvmap_max
from jax import lax

import dpjax
from tests.loss.one_device import assert_exact, assert_split, says_once
from tests.loss.test_backward_rules import identity_with
from tests.oracle import Compilations, assert_close, mine, normal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def mapped_in_batches(w, x, key):
    def one(row, key):
        return jnp.tanh(row @ w) * jax.random.normal(key, row.shape)

    return lax.map(lambda args: one(*args), (x, jax.random.split(key, len(x))), batch_size=4).mean()


def an_ensemble_mapped_in_batches(w, x, key):
    return jax.vmap(lambda w: mapped_in_batches(w, x, key))(jnp.stack([w, w.T])).prod()


def chunked_cross_entropy(w, x, _):
    tokens = jnp.sin(x[:, None] * jnp.arange(1, 7)[:, None])

    @jax.checkpoint
    def add(sums, chunk):
        real = chunk[:, 0] > -0.5
        losses = optax.softmax_cross_entropy_with_integer_labels(chunk @ w, chunk.argmax(1))
        return (sums[0] + (losses * real).sum(), sums[1] + real.sum()), None

    (total, count), _ = jax.jit(lambda x: lax.scan(add, (0.5, 0), x))(tokens.reshape(-1, 3, 4))
    return total / count


def three_factors(w, x, _):
    """For few rows the best order starts with `x`, and for many with the two weights."""
    wide = jnp.tile(w, (5, 8))
    return jnp.tanh(jnp.einsum("bd,dh,hf->bf", jnp.tile(x, 5), wide, wide.T) / 50).mean()


def select_beside_an_axis_of_five(w, x, _):
    """A device has five of the 13 rows."""

    def one(column, row):
        return lax.select(True, column, row)

    h = jnp.tanh(x @ w)[:, np.arange(5) % 4]
    return (jax.vmap(one, (1, 0))(h.T, 2 * h) ** 2).mean()


SPLIT = [
    mapped_in_batches,
    an_ensemble_mapped_in_batches,
    chunked_cross_entropy,
    three_factors,
    select_beside_an_axis_of_five,
]


@pytest.mark.everywhere
@pytest.mark.parametrize("loss", SPLIT)
def test_it_is_exact_and_split(loss):
    assert_exact(loss, (13, 24))
    if dpjax.init().size == 1:
        assert_split(loss)


@pytest.mark.slow
@pytest.mark.parametrize("loss", SPLIT)
def test_with_one_row_in_each_micro_batch(loss):
    assert_exact(loss, (6,), accumulate=2)


def test_a_mapped_function_that_knows_the_number_of_rows_is_not_trusted():
    def loss(w, x, _):
        return lax.map(lambda row: jnp.tanh(row @ w / len(x)), x, batch_size=4).sum()

    with says_once("plain jit"):
        assert_exact(loss)


def test_a_carry_that_the_body_reads_is_no_running_sum():
    def loss(w, x, _):
        return lax.scan(lambda total, row: (total + jnp.sin(total + row @ w[0]), None), 0.0, x)[0]

    with says_once("plain jit"):
        assert_exact(loss)


def under_map(fn):
    return lambda w, x, key: lax.map(
        lambda args: fn(w, *args, len(x)), (x, jax.random.split(key, len(x))), batch_size=3
    ).mean()


def clipped_weight(w, row, key, _):
    return jnp.tanh(row @ identity_with(lambda g: jnp.clip(g, -0.02, 0.02))(w))


def cotangent_by_the_count(w, row, key, count):
    return identity_with(lambda g: g / count)(row @ w) ** 2


def draws_from_the_first_key(w, row, key, _):
    key = jax.random.wrap_key_data(jnp.tile(jax.random.key_data(key), 2), impl="rbg")
    return row @ w * jax.random.normal(key, row.shape)


def largest_of_its_vmap(w, row, key, _):
    return row @ w * unvmap_max(row.argmax())


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn", [clipped_weight, cotangent_by_the_count, draws_from_the_first_key, largest_of_its_vmap]
)
def test_a_mapped_function_that_sees_the_other_rows_of_its_chunk(fn):
    with says_once("plain jit"):
        assert_exact(under_map(fn), (13, 12))


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_mapped_function_that_counts_its_calls(batch_size):
    def loss(w, x, _):
        calls = itertools.count(1)
        h = lax.map(lambda row: jnp.sin(row @ w * next(calls)), x, batch_size=batch_size)
        return h.mean() * next(calls)

    with warnings.catch_warnings(action="ignore"):  # A remainder is traced by a second call.
        assert_exact(loss, (13, 12))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_running_sum_that_is_not_over_rows_stays_a_loop(dtype):
    def loss(w, x, _):
        h = jnp.tile(x, 32).astype(dtype)
        return (lax.scan(lambda c, _: (c + h, None), 0 * h, length=600)[0][:, :4] @ w).mean()

    assert_exact(loss, accumulate=2)


def test_jax_is_left_as_it_was():
    before = lax.map, lax.with_sharding_constraint
    assert_exact(mapped_in_batches)
    assert (lax.map, lax.with_sharding_constraint) == before


@pytest.mark.slow
@pytest.mark.everywhere
def test_a_per_row_metric_does_not_compile_for_every_count():
    init, step = dpjax.make_train_step(
        lambda w, x: ((w * x).mean(), {"rows": dpjax.PerRow(x)}), optax.sgd(0.1)
    )
    state, _ = step(init(1.0), dpjax.shard(mine(normal(0, 64)), size=64))
    with Compilations() as compilations:
        for count in range(20, 60):
            state, metrics = step(state, dpjax.shard(mine(normal(0, count)), size=64))
            assert_close(metrics["rows"], normal(0, count))
    # Eight slices, for each of which JAX before 0.12 compiles two programs, and two that all share.
    assert compilations.count <= (8 if jax.__version_info__ >= (0, 12) else 18)
