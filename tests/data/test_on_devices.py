"""Data that is made on the devices, and goes into a step inside the user's own `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import dpjax
from tests.oracle import assert_close, mesh_of, normal, spread, train_plainly

pytestmark = [pytest.mark.everywhere, pytest.mark.filterwarnings("error::UserWarning")]
OPTIMIZER, W = optax.sgd(0.1, 0.9), normal(0, 4, 8)


def made(seed, rows):
    first, second = jax.random.split(jax.random.key(seed))
    return {"x": jax.random.normal(first, (rows, 4)), "keys": jax.random.split(second, rows)}


def centred(w, data):
    """It depends on the number of rows, and on each row's key."""
    noise = jax.vmap(jax.random.normal)(data["keys"])
    return (jnp.tanh(data["x"] @ w).sum(1) * (noise - noise.mean()) / noise.std()).mean()


def in_batch_negatives(w, data):
    h = data["x"] @ w
    return -jnp.diag(jax.nn.log_softmax(h @ h[::-1].T / 8)).mean()


@pytest.mark.parametrize(
    ("loss_fn", "rows", "options"),
    [
        (centred, 13, {}),
        (centred, 16, {"shard_params": True}),
        pytest.param(centred, 3, {"shard_optimizer": True}, marks=pytest.mark.thorough),
        pytest.param(centred, 13, {"accumulate": 2, "shard_params": 2}, marks=pytest.mark.thorough),
        pytest.param(in_batch_negatives, 13, {}, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.slow
def test_steps_in_a_scan_match_one_device(loss_fn, rows, options):
    init, step = dpjax.make_train_step(loss_fn, OPTIMIZER, mesh=mesh_of(4), **options)

    @jax.jit
    def run(state):
        return lax.scan(lambda s, i: step(s, dpjax.Batch(made(i, rows))), state, jnp.arange(3))

    state, metrics = run(init(W))
    expected, losses = train_plainly(loss_fn, OPTIMIZER, W, [made(i, rows) for i in range(3)])
    assert_close(metrics["loss"], np.array(losses))
    assert_close(jax.jit(jnp.copy, out_shardings=state.step.sharding)(state.params), expected)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [13, pytest.param(16, marks=pytest.mark.thorough)])
def test_a_batch_may_be_made_in_one_jit_and_used_in_another_or_in_none(rows):
    init, step = dpjax.make_train_step(in_batch_negatives, OPTIMIZER, mesh=mesh_of(4))
    x = normal(1, 16, 4)
    batch = jax.jit(lambda x: dpjax.Batch({"x": x[:rows]}))(spread(x, mesh_of(4)))
    expected, _ = train_plainly(in_batch_negatives, OPTIMIZER, W, [{"x": x[:rows]}])
    assert_close(step(init(W), batch)[0].params, expected)
    assert_close(jax.jit(step)(init(W), batch)[0].params, expected)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [5, pytest.param(8, marks=pytest.mark.thorough)])
def test_a_scan_may_take_its_batches_from_a_stack(rows):
    init, step = dpjax.make_train_step(in_batch_negatives, OPTIMIZER, mesh=mesh_of(4))
    x = normal(1, 3, rows, 4)

    @jax.jit
    def run(state):
        return lax.scan(step, state, jax.vmap(dpjax.Batch)({"x": x}))[0]

    expected, _ = train_plainly(in_batch_negatives, OPTIMIZER, W, [{"x": own} for own in x])
    assert_close(run(init(W)).params, expected)


@pytest.mark.slow
def test_a_mask_that_was_made_on_the_devices_may_have_any_length():
    def loss_fn(w, x):
        return (x @ w).var()

    def masked(x):
        return dpjax.Batch(jnp.where(x[:13, :1] > 0, x[:13], jnp.nan), x[:13, 0] > 0)

    init, step = dpjax.make_train_step(loss_fn, OPTIMIZER, mesh=mesh_of(4))
    x = normal(1, 16, 4)
    expected, _ = train_plainly(loss_fn, OPTIMIZER, W, [x[:13][x[:13, 0] > 0]])
    x = spread(x, mesh_of(4))
    assert_close(jax.jit(lambda s, x: step(s, masked(x)))(init(W), x)[0].params, expected)
    assert_close(step(init(W), jax.jit(masked)(x))[0].params, expected)


@pytest.mark.parametrize("kind", ["batch", "numpy mask", "jax mask"])
def test_a_jit_may_close_over_a_batch_or_a_mask(kind):
    init, step = dpjax.make_train_step(lambda w, x: w * x.mean(), optax.sgd(1), mesh=mesh_of(4))
    whole = jax.jit(lambda: dpjax.Batch(jnp.arange(9.0)))()
    mask = (jnp if kind == "jax mask" else np).arange(13) < 9

    @jax.jit
    def run(state):
        return step(state, whole if kind == "batch" else dpjax.Batch(jnp.arange(13.0), mask))

    assert_close(run(init(0.0))[0].params, -4.0)


@pytest.mark.slow
def test_value_and_grad_takes_it_too():
    fn = dpjax.value_and_grad(centred, mesh=mesh_of(4))
    out, grad = jax.jit(lambda w: fn(w, dpjax.Batch(made(0, 13))))(W)
    assert_close((out.loss, grad), jax.jit(jax.value_and_grad(centred))(W, made(0, 13)))


@pytest.mark.several
def test_the_error_for_bare_arrays_names_batch():
    init, step = dpjax.make_train_step(centred, OPTIMIZER)
    with pytest.raises(ValueError, match=r"made inside your jit, pass dpjax\.Batch\(data\)"):
        jax.jit(lambda state: step(state, made(0, 13)))(init(W))
