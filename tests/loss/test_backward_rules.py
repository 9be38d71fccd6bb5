"""Custom derivatives see the cotangents that one device would give them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import dpjax
from tests.loss.catalogue import hidden, make_batch, make_params, token_mean
from tests.loss.test_global_batch import gradient, program
from tests.oracle import assert_close, mesh_of, mine, normal

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.interpreters]
everywhere = pytest.mark.everywhere


def identity_with(rule):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    return identity


BY_ROW = {
    "clip": lambda g: jnp.clip(g, -0.02, 0.02),
    "unit rows": lambda g: g / jnp.linalg.norm(g, axis=-1, keepdims=True) / 100,
    "shifted": lambda g: g + 0.01,
    "reversed": lambda g: -g,
    "times the count": lambda g: g * len(g) / 10,
}
BY_BATCH = {
    "clip the norm": lambda g: g * jnp.minimum(1, 0.05 / jnp.linalg.norm(g)),
    "centred": lambda g: g - g.mean(0),
}
ENDINGS = {
    "rows": lambda errors: errors,
    "mean": jnp.mean,
    "rmse": lambda errors: jnp.sqrt(errors.mean()),
}


def check(loss_fn, rows=13, **options):
    params, batch = make_params(), make_batch(rows)
    expected = jax.jit(jax.value_and_grad(lambda p: loss_fn(p, batch).mean()))(params)
    assert_close(gradient(loss_fn, params, batch, **options), expected)


def on_activations(rule, ending=jnp.mean):
    return lambda p, b: ending((identity_with(rule)(hidden(p, b["x"])) - b["other"]) ** 2)


@everywhere
@pytest.mark.parametrize(
    ("ending", "rows", "accumulate"), [("rows", 12, 1), ("mean", 13, 2), ("rmse", 7, 2)]
)
@pytest.mark.parametrize("name", BY_ROW)
def test_rules_on_each_row(name, ending, rows, accumulate):
    check(on_activations(BY_ROW[name], ENDINGS[ending]), rows, accumulate=accumulate)


@everywhere
@pytest.mark.parametrize("name", BY_BATCH)
def test_rules_on_the_whole_batch(name):
    loss_fn = on_activations(BY_BATCH[name])
    check(loss_fn)
    check(loss_fn, accumulate=2)


@everywhere
@pytest.mark.parametrize("penalty", [0, 0.01])
def test_a_rule_on_a_parameter_sees_its_whole_cotangent(penalty):
    def loss_fn(p, b):
        p = p | {"w": identity_with(BY_ROW["clip"])(p["w"])}
        return token_mean(p, b) + (penalty and penalty * (p["w"] ** 2).sum())

    check(loss_fn)


def test_a_layer_with_a_rule_of_its_own_inside_scan():
    @jax.custom_vjp
    def dense(x, w):
        return x @ w

    dense.defvjp(
        lambda x, w: (x @ w, (x, w)),
        lambda saved, g: (g @ saved[1].T, jnp.clip(saved[0].T @ g, -0.1, 0.1)),
    )
    check(lambda p, b: jax.lax.scan(lambda x, w: (dense(x, w), 0), b["x"], p["layers"])[0] ** 2)


@pytest.mark.slow
def test_a_rule_that_moves_rows_or_hides_a_sum_runs_on_all_rows():
    fused = jax.custom_vjp(lambda x: (x**2).mean())
    fused.defvjp(lambda x: (fused(x), x), lambda x, g: (jnp.clip(2 * g * x / x.size, -0.02, 1),))
    for loss_fn in (on_activations(lambda g: g[::-1]), lambda p, b: fused(hidden(p, b["x"]))):
        check(loss_fn)


def test_a_linear_rule_adds_no_collective():
    straight_through = jax.custom_vjp(lambda x: jnp.round(x))
    straight_through.defvjp(lambda x: (jnp.round(x), None), lambda _, g: (g,))

    def loss_fn(p, b):
        return straight_through(hidden(p | {"w": straight_through(p["w"])}, b["x"])).mean()

    assert program(loss_fn, accumulate=2)[0] == ["all_reduce"]
    check(loss_fn, accumulate=2)


@everywhere
@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "shard_optimizer": True}], ids=str)
@pytest.mark.parametrize("product", ["Fp8DotGeneralOp", "Fp8DirectDotGeneralOp"])
@pytest.mark.filterwarnings("ignore:The Fp8DotGeneralOp is deprecated")
@pytest.mark.slow
def test_flaxs_fp8_layers(product, options):
    model = nn.Dense(4, dot_general_cls=getattr(nn.fp8_ops, product))
    batch = {"x": np.ones((13, 3), np.float32), "y": normal(0, 13, 4)}
    batch["x"][9, 1] = 100

    def loss_fn(variables, batch):
        return abs(model.apply(variables, batch["x"]) - batch["y"]).mean()

    variables = model.init(jax.random.key(0), batch["x"])
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.sgd(0.1))
    plain = TrainState.create(apply_fn=None, params=variables, tx=optimizer)
    init, step = dpjax.make_train_step(loss_fn, optimizer, mesh=mesh_of(4), **options)
    state, one_device = init(variables), jax.jit(jax.grad(loss_fn))
    for _ in range(3):
        grads = one_device(plain.params, batch)
        last, plain = plain.params, plain.apply_gradients(grads=grads)
        state, _ = step(state, mine(batch))
    assert_close(state.params, plain.params)
    (scales,) = state.params["_overwrite_with_gradient"].values()
    assert scales["input_amax_history"].max() == 100
    assert_close(gradient(loss_fn, last, batch)[1], grads)
    dpjax.testing.assert_matches_single_device(loss_fn, optimizer, variables, mine(batch))
