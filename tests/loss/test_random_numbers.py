"""Every draw has its one-device value, from any key."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax, random

import dpjax
from dpjax._partition.rows.draws import high_word
from tests.flax_nnx import need_nnx
from tests.loss.one_device import assert_exact, assert_split, rows_of, weights
from tests.oracle import Compilations, assert_close, mesh_of, mine, train

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
everywhere = pytest.mark.everywhere
SGD = optax.sgd(0.1)


def dropout(x, key):
    return nn.Dropout(0.4, deterministic=False).apply({}, x, rngs={"dropout": key})


def in_a_while_loop(x, key):
    def round_(carry):
        i, x = carry
        return i + 1, dropout(x, random.fold_in(key, i))

    return x * lax.while_loop(lambda c: c[0] < 2, round_, (0, lax.stop_gradient(x)))[1]


def two_views(x, key):
    first, second = jnp.split(dropout(jnp.concatenate([x, jnp.sin(x)]), key), 2)
    return first - second


# Each takes and returns one value for each row and feature.
BY_INDEX = {
    "dropout": dropout,
    "normal": lambda x, key: x * random.normal(key, x.shape),
    "half precision": lambda x, key: x * random.uniform(key, x.shape, jnp.bfloat16),
    "bytes": lambda x, key: x * random.bits(key, x.shape, jnp.uint8) / 256,
    "randint": lambda x, key: x * random.randint(key, x.shape, 0, 5),
    "categorical": lambda x, key: x * random.categorical(key, x)[:, None],
    "truncated_normal": lambda x, key: x * random.truncated_normal(key, -1, 1, x.shape),
    "laplace and gumbel": lambda x, key: (
        x * random.laplace(key, x.shape) + random.gumbel(key, x.shape)
    ),
    "rows last": lambda x, key: dropout(x.T, key).T,
    "rows in the middle": lambda x, key: x * random.normal(key, (2, *x.shape)).sum(0),
    "flattened": lambda x, key: dropout(x.ravel(), key).reshape(x.shape),
    "time first, flattened": lambda x, key: dropout(x.T.ravel(), key).reshape(-1, len(x)).T,
    "two views": two_views,
    "a key for each row": lambda x, key: jax.vmap(dropout)(x, random.split(key, len(x))),
    "several keys": lambda x, key: jax.vmap(dropout, (None, 0))(x, random.split(key)).sum(0),
    "a constant key": lambda x, _: dropout(x, random.key(1)),
    "a raw key": lambda x, _: dropout(x, random.PRNGKey(1)),
    "scan": lambda x, key: lax.scan(lambda x, k: (dropout(x, k), 0), x, random.split(key))[0],
    "remat": jax.checkpoint(dropout),
    "cond": lambda x, key: lax.cond(random.bernoulli(key, 0.9), dropout, lambda x, _: x, x, key),
    "while_loop": in_a_while_loop,
    "gamma from each row's key": lambda x, key: jax.vmap(
        lambda x, key: random.gamma(key, 1 + x**2)
    )(x, random.split(key, len(x))),
}
WHOLE = {
    "poisson": lambda x, key: x * random.poisson(key, 5.0, x.shape),
    "poisson with a large rate": lambda x, key: x * random.poisson(key, 20.0, x.shape) / 20,
    "gamma": lambda x, key: x * random.gamma(key, 2.0, x.shape),
    "beta": lambda x, key: x * random.beta(key, 2.0, 3.0, (len(x), 1)),
    "t": lambda x, key: x * random.t(key, 5.0, x.shape),
    "dirichlet": lambda x, key: x * random.dirichlet(key, jnp.ones(x.shape)),
    "rbg": lambda x, _: dropout(x, random.key(1, impl="rbg")),
    "rbg for each row": lambda x, _: jax.vmap(dropout)(
        x, random.split(random.key(1, impl="unsafe_rbg"), len(x))
    ),
}
FROM_THE_MODEL = {
    "gamma": lambda x, key: random.gamma(key, 1 + x**2),
    "poisson": lambda x, key: x * random.poisson(key, 1 + x**2),
    "binomial": lambda x, key: x * random.binomial(key, 5, jax.nn.sigmoid(lax.stop_gradient(x))),
    "permutation": lambda x, key: x * random.permutation(key, x),
}


def loss_with(noise):
    return lambda w, x, key: jnp.sin(noise(jnp.tanh(x @ w), key) @ w).mean()


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("name", BY_INDEX)
def test_each_device_draws_only_its_own_rows(name):
    assert_exact(loss_with(BY_INDEX[name]))
    if dpjax.init().size == 1:
        assert_split(loss_with(BY_INDEX[name]))


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("name", WHOLE)
def test_draws_that_need_the_whole_shape(name):
    assert_exact(loss_with(WHOLE[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", FROM_THE_MODEL)
def test_distributions_that_the_model_gives(name):
    assert_exact(loss_with(FROM_THE_MODEL[name]))


@pytest.mark.parametrize("name", ["dropout", "two views", "scan", "while_loop", "beta", "rbg"])
@pytest.mark.parametrize(("devices", "accumulate"), [(3, 2), (1, 1), (8, 2)])
def test_on_any_number_of_devices_and_micro_batches(devices, accumulate, name):
    """On eight devices, each micro-batch has a single row."""
    assert_exact(loss_with((BY_INDEX | WHOLE)[name]), devices=devices, accumulate=accumulate)


@pytest.mark.slow
def test_without_partitionable_threefry():
    with jax.threefry_partitionable(False):
        assert_exact(loss_with(dropout))


@pytest.mark.slow
def test_in_64_bits():
    with jax.enable_x64():
        assert_exact(loss_with(lambda x, key: x * random.normal(key, x.shape, jnp.float64)))


@pytest.mark.slow
@given(st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1))
def test_an_index_may_exceed_32_bits(x, factor):
    assert high_word(jnp.uint32(x), factor) == x * factor >> 32


def noisy(w, x, ctx):
    return loss_with(dropout)(w, x, ctx.key)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("devices", [3, 1])
def test_training_follows_the_seed_and_the_step_and_compiles_once(devices):
    init, step = dpjax.make_train_step(noisy, SGD, mesh=mesh_of(devices))
    state, w = init(weights(), seed=5), weights()
    seed = random.wrap_key_data(np.asarray(state.key))
    state, _ = step(state, mine(rows_of(16)))
    with Compilations() as compilations:
        state, _ = step(state, mine(rows_of(13)))
    for number, count in enumerate((16, 13)):
        ctx = dpjax.Context(random.fold_in(seed, number), None, None)
        w = w - 0.1 * jax.jit(jax.grad(noisy))(w, rows_of(count), ctx)
    assert_close((state.params, compilations.count), (w, 0))


@pytest.mark.slow
def test_keys_in_the_model_state_and_in_extra():
    def loss_fn(w, x, ctx):
        key, own = random.split(ctx.model_state)
        loss = loss_with(dropout)(w, x, own) + loss_with(dropout)(w, x, ctx.extra)
        return dpjax.Output(loss, model_state=key)

    fn = dpjax.value_and_grad(loss_fn, mesh=mesh_of(3), accumulate=2)
    ctx = dpjax.Context(None, random.PRNGKey(0), None, extra=random.key(1))
    output, grad = fn(weights(), rows_of(13), model_state=ctx.model_state, extra=ctx.extra)
    expected = jax.grad(lambda w: loss_fn(w, rows_of(13), ctx).loss)(weights())
    assert_close((grad, output.model_state), (expected, random.split(ctx.model_state)[0]))


@pytest.mark.slow
def test_only_global_batch_false_gives_each_device_its_own_key():
    def loss_fn(w, ids, ctx):
        return w[ids] * random.uniform(ctx.key)

    def distinct(**options):
        fn = dpjax.value_and_grad(loss_fn, mesh=mesh_of(4), accumulate=2, **options)
        return len(set(fn(np.ones(8), np.arange(8))[1].tolist()))

    assert (distinct(), distinct(global_batch=False)) == (1, 8)


@pytest.mark.slow
def test_nnx_dropout_without_a_key_draws_anew_at_each_call():
    nnx = need_nnx()
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    loss_fn, params, _ = dpjax.nnx.split(model, lambda model, x: (model(x) ** 2).mean())
    fn, x = dpjax.value_and_grad(loss_fn), rows_of(13)
    losses = [float(fn(params, x)[0].loss) for _ in range(3)]
    assert len(set(losses)) == 3 and losses[1] == fn(params, x, key=random.key(1))[0].loss


def test_inside_jit_a_loss_that_draws_needs_a_key():
    with pytest.raises(ValueError, match="Pass a new key="):
        jax.jit(dpjax.value_and_grad(noisy))(weights(), rows_of(8))
    shaken = jax.custom_vjp(lambda x, key: x)
    shaken.defvjp(lambda x, key: (x, key), lambda key, g: (g + random.normal(key, g.shape), None))
    with pytest.raises(ValueError, match="Pass a new key="):
        jax.jit(dpjax.value_and_grad(lambda w, x, ctx: shaken(w * x, ctx.key)))(1.0, np.ones(8))


@pytest.mark.slow
def test_predict_draws_anew_at_each_step_and_alike_on_any_devices():
    def draw(_, x, ctx):
        return random.uniform(ctx.key, (len(x),)), jax.vmap(random.uniform)(ctx.row_keys)

    def drawn(devices, steps):
        state, _ = train(noisy, SGD, weights(), [rows_of(8)] * steps, mesh=mesh_of(devices))
        return np.ravel(
            dpjax.predict(draw, state, dpjax.batches(rows_of(13), 8, mesh=mesh_of(devices)))
        )

    first = drawn(3, 0)
    assert len({*first, *drawn(3, 1)}) == 4 * 13 and (first == drawn(1, 0)).all()
