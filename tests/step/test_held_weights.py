"""With accumulation, weights are cast and gathered once, and the result stays one device's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import dpjax
from dpjax._jaxpr.live_bytes import live_bytes
from tests.oracle import assert_close, mesh_of, normal, train

pytestmark = pytest.mark.usefixtures("as_on_gpus")


def product(x, w):
    return (x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)).astype(jnp.float32)


def layers(params, x):
    return lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(product(x, w.T)), None)), x, params)[0]


LOSSES = {
    "cast in each layer": layers,
    "cast twice": lambda p, x: product(x, p[0]) + product(x**2, p[0]),
    "cast in each round": lambda p, x: lax.fori_loop(0, 3, lambda _, x: product(x, p[1]), x),
    "also in float32": lambda p, x: layers(p, x) + (p**2).sum(),
    "a token mean": lambda p, x: (layers(p, x) * (x > 0)).sum() / (x > 0).sum(),
    "in-batch negatives": lambda p, x: jax.nn.logsumexp(layers(p, x) @ x.T, 1),
}


@pytest.mark.parametrize("layout", [True, pytest.param(False, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", LOSSES)
def test_held_weights_give_the_one_device_gradient(name, layout):
    params, x = normal(0, 3, 16, 16) / 4, normal(1, 7, 16)
    options = {"mesh": mesh_of(2), "accumulate": 2, "shard_params": layout}
    state, _ = train(LOSSES[name], optax.sgd(1.0), params, [x], **options)
    plain = jax.grad(lambda p: LOSSES[name](p, x).mean())(params)
    # Each micro-batch's gradient is rounded to bfloat16, and so is one device's.
    assert_close(params - state.params, plain, 2**-6 * abs(plain).max())


def test_a_weight_that_is_cast_twice_keeps_its_float32_sum():
    def tied(w, x):
        return sum((w.astype(jnp.bfloat16) * x[:, i]).astype(jnp.float32).sum(1) for i in (0, 1))

    x = np.broadcast_to(np.array([[256, 1], [-256, 0]] * 2, jnp.bfloat16)[..., None], (4, 2, 8))
    assert_close(
        dpjax.value_and_grad(tied, mesh=mesh_of(2), accumulate=2)(np.zeros(8), x)[1],
        [0.5] * np.ones(8),
    )


@pytest.mark.parametrize(
    ("rows", "extra", "constant", "holds"),
    [(4, 1, 1, True), (4096, 1, 1, False), (4, 25_000, 1, False), (4, 1, 25_000, False)],
)
def test_weights_are_held_only_if_all_else_leaves_room(rows, extra, constant, holds, monkeypatch):
    def loss_fn(params, x, ctx):
        return layers(params, x) * ctx.extra[ctx.step] * table[ctx.step]

    table = jnp.ones(constant)
    monkeypatch.setattr("dpjax._step.plan.memory_of", lambda _: 100_000)
    options = {"mesh": mesh_of(2), "accumulate": 2, "shard_params": True}
    init, step = dpjax.make_train_step(loss_fn, optax.sgd(1.0), **options)
    text = str(step.explain(init(normal(0, 3, 16, 16)), np.ones((rows, 16)), np.ones(extra)))
    assert ("gather the weights once" in text) is holds
    assert ("at each use" in text) is not holds


def test_a_table_of_which_few_rows_are_read_stays_sharded():
    def loss_fn(params, ids):
        return product(params["table"][ids], params["w"]) ** 2

    options = {"mesh": mesh_of(2), "accumulate": 2, "shard_params": True}
    init, step = dpjax.make_train_step(loss_fn, optax.sgd(1.0), **options)
    state = init({"table": normal(0, 512, 64), "w": normal(1, 64, 64)})
    (line,) = (x for x in str(step.explain(state, np.arange(8))).splitlines() if "each use" in x)
    assert "table" in line and "'w'" not in line


def test_live_bytes_counts_what_is_needed_at_once():
    def chain(x):
        kept = jnp.sin(x)
        return lax.scan(lambda y, _: (jnp.cos(jnp.exp(y)), None), jnp.tanh(x), length=9)[0] + kept

    # The kept array, the loop's carry before and after, and two arrays inside it.
    assert live_bytes(jax.make_jaxpr(chain)(np.ones(100, np.float32))) == 5 * 400


@pytest.mark.skipif(
    jax.__version__.startswith("0.11."), reason="its XLA crashes on an empty array in shard_map"
)
def test_a_scan_of_no_layers():
    params, x = (np.zeros((0, 16, 16)), 1.0), normal(0, 8, 16)
    options = {"mesh": mesh_of(2), "accumulate": 2}
    state, _ = train(lambda p, x: p[1] * layers(p[0], x), optax.sgd(1.0), params, [x], **options)
    assert_close(state.params[1], 1 - x.mean())
