"""Tiles and checkpoints give the one-device values, and remove the values that they should."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dpjax._jaxpr.atoms import nbytes
from dpjax._jaxpr.interpret import replaying
from dpjax._jaxpr.primitives import equations
from dpjax._memory import estimate
from dpjax._memory.recompute import LEVELS
from dpjax._memory.rewrite import leaner
from tests.memory import losses
from tests.memory.losses import VOCABULARY, check, cross_entropy, make_batch, make_params
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def rewritten(fn, args, recompute=False, tile_bytes=0):
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return replaying(leaner(jaxpr, args[0], recompute, tile_bytes), shapes)


def widest(fn, *args):
    """The bytes of the gradient's largest value, apart from broadcasts, which XLA never stores."""
    eqns = equations(jax.make_jaxpr(jax.grad(fn))(*args))
    computed = (eqn for eqn in eqns if eqn.primitive is not jax.lax.broadcast_in_dim_p)
    return max(nbytes([v]) for eqn in computed for v in eqn.outvars)


def assert_same(fn, lean, *args):
    expected = jax.jit(jax.value_and_grad(fn))(*args)
    scale = max(1, *(abs(x).max() for x in jax.tree.leaves(expected)))
    assert_close(jax.jit(jax.value_and_grad(lean))(*args), expected, 2e-5 * scale)


def with_backward_rule(change):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, grad: (change(grad),))
    return identity


clipped = with_backward_rule(lambda grad: grad.clip(-1e-4, 1e-4))


def shifted(z, y, _):
    accuracy = (z[:, :-1].argmax(-1) == y[:, 1:]).mean()
    return cross_entropy(z[:, :-1], y[:, 1:]).mean() + accuracy + 1e-3 * (z**2).mean()


def smoothed(z, y, _):
    labels = optax.smooth_labels(jax.nn.one_hot(y, VOCABULARY), 0.1)
    return optax.softmax_cross_entropy(z, labels).mean()


def distilled(z, _, teacher):
    return optax.kl_divergence(jax.nn.log_softmax(z), jax.nn.softmax(teacher)).mean()


@jax.custom_vjp
def fused_loss(z, targets, weights):
    return weights * -(targets * jax.nn.log_softmax(z)).sum(-1)


def fused_backward(given, grad):
    z, targets, weights = given
    own = (grad * weights)[..., None] * (jax.nn.softmax(z) - targets)
    return own, None, grad * fused_loss(z, targets, 1.0)


fused_loss.defvjp(lambda *args: (fused_loss(*args), args), fused_backward)

INDEPENDENT = {
    "cross-entropy": lambda z, y, _: cross_entropy(z, y).mean(),
    "shifted": shifted,
    "shifted late": lambda z, y, _: (
        -jnp.take_along_axis(jax.nn.log_softmax(z)[:, :-1], y[:, 1:, None], -1).mean()
    ),
    "flattened": lambda z, y, _: cross_entropy(z.reshape(-1, VOCABULARY), y.ravel()).mean(),
    "smoothed": smoothed,
    "distilled": distilled,
    "capped": lambda z, y, _: cross_entropy(30 * jnp.tanh(z / 30), y).mean(),
    "banned": lambda z, y, _: cross_entropy(z.at[..., 0].set(-1e9), y | 1).mean(),
    "sigmoid": lambda z, y, _: optax.sigmoid_binary_cross_entropy(
        z, jax.nn.one_hot(y, VOCABULARY)
    ).mean(),
    "by position": lambda z, y, _: (jax.nn.softplus(z) * jnp.arange(z.shape[1])[:, None]).mean(),
    "clipped gradient": lambda z, y, _: (clipped(z) ** 2).mean(),
    "indexed": lambda z, y, _: (
        -jax.nn.log_softmax(z.reshape(-1, VOCABULARY))[jnp.arange(y.size), y.ravel()].mean()
    ),
    "indexed twice": lambda z, y, _: (
        -jax.nn.log_softmax(z)[np.arange(len(y))[:, None], jnp.arange(y.shape[1]), y].mean()
    ),
    "answer only": lambda z, y, _: cross_entropy(
        jax.lax.slice_in_dim(z, y.shape[1] * 2 // 3, None, axis=1), y[:, y.shape[1] * 2 // 3 :]
    ).mean(),
    "contracted": lambda z, y, _: jnp.einsum(
        "btv,btv->", jax.nn.log_softmax(z), jax.nn.one_hot(y, VOCABULARY) / -y.size
    ),
    "own rule": lambda z, y, _: fused_loss(z, jax.nn.one_hot(y, VOCABULARY), y / 99).mean(),
    "own checkpoint": lambda z, y, _: cross_entropy(jax.checkpoint(jnp.sin)(z), y).mean(),
}
MIXED = {
    "centred": lambda z, y, _: cross_entropy(z - z.mean((0, 1)), y).mean(),
    "summed along time": lambda z, y, _: cross_entropy(z.cumsum(1) / 9, y).mean(),
    "rolled": lambda z, y, _: cross_entropy(jnp.roll(z, 1, 1), y).mean(),
    "differenced": lambda z, y, _: ((z[:, 1:] - z[:, :-1]) ** 2).mean(),
    "reversed": lambda z, y, _: (z[:, ::-1] * z).mean(),
    "gradient of unit norm": lambda z, y, _: (
        with_backward_rule(lambda grad: grad / jnp.linalg.norm(grad))(z) ** 2
    ).mean(),
    "tied maximum": lambda z, y, _: (z - jax.lax.stop_gradient(z - z.round().clip(max=1))).max(),
    "noisy": lambda z, y, _: cross_entropy(
        z + jax.random.normal(jax.random.key(0), z.shape), y
    ).mean(),
    "indexed backwards": lambda z, y, _: z[0, jnp.arange(y.shape[1])[::-1], y[0]].mean(),
    "clipped, then shifted": lambda z, y, _: shifted(clipped(z), y, _),
    "clipped, and read twice": lambda z, y, teacher: (
        (z * (prior := clipped(jax.nn.one_hot(y, VOCABULARY) * z.shape[0] + teacher.mean()))).mean()
        - prior.cumsum(1).mean() / 9
    ),
    "top five": lambda z, y, _: jax.lax.top_k(z, 5)[0].mean(),
}


def on_logits(head, rows, tokens):
    def fn(params, batch):
        h = params["table"][batch["tokens"]]
        return head(h @ params["head"] + params["bias"], batch["next"], h @ params["teacher"])

    return fn, make_params(), make_batch(rows, tokens)


@pytest.mark.interpreters
@pytest.mark.parametrize("rows", [1, pytest.param(2, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_logits_never_exist_whole(name, rows):
    fn, *args = on_logits(INDEPENDENT[name], rows, 67)
    lean = rewritten(fn, args, tile_bytes=10_000)
    assert widest(lean, *args) <= 10_000 < widest(fn, *args) / 4
    assert_same(fn, lean, *args)


@pytest.mark.parametrize("name", MIXED)
def test_positions_that_meet_keep_their_values(name):
    fn, *args = on_logits(MIXED[name], 1, 67)
    assert_same(fn, rewritten(fn, args, tile_bytes=10_000), *args)


@pytest.mark.slow
@settings(max_examples=6)
@given(
    st.sampled_from(sorted(INDEPENDENT | MIXED)),
    st.integers(1, 3),
    st.integers(2, 20),
    st.integers(256, 20_000),
    st.sampled_from([False, *LEVELS]),
)
def test_any_sizes(name, rows, tokens, tile_bytes, recompute):
    fn, *args = on_logits((INDEPENDENT | MIXED)[name], rows, tokens)
    assert_same(fn, rewritten(fn, args, recompute, tile_bytes), *args)


@pytest.mark.slow
@pytest.mark.parametrize("model", [losses.scanned, losses.unrolled])
def test_attention_and_wide_layers_are_tiled(model):
    def fn(params, batch):
        return (model(params, batch) ** 2).mean()

    args = make_params(2), make_batch(1, 128)
    lean = rewritten(fn, args, tile_bytes=8192)
    assert widest(lean, *args) <= 8192  # The scores take 131,072 bytes, and the MLP 24,576.
    assert_same(fn, lean, *args)


def test_tiles_add_their_gradients_in_float32():
    def fn(w, x):
        return (x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)).astype(jnp.float32).sum()

    args = normal(0, 2, 64), np.ones((600, 2), np.float32)
    grad = jax.grad(rewritten(fn, args, tile_bytes=256))(*args)
    assert (grad == 600).all()  # In bfloat16, a sum of ones stops at 256.


@pytest.mark.interpreters
@pytest.mark.parametrize("model", [losses.scanned, losses.unrolled])
def test_each_level_keeps_less(model):
    def fn(params, batch):
        return (model(params, batch) ** 2).mean()

    def kept(fn):
        pullback = jax.eval_shape(lambda p: jax.vjp(lambda p: fn(p, args[1]), p)[1], args[0])
        return sum(x.size for x in jax.tree.leaves(pullback))

    args = make_params(8), make_batch(2)
    sizes = [kept(fn), *(kept(rewritten(fn, args, level)) for level in LEVELS)]
    assert sizes == sorted(set(sizes), reverse=True) and sizes[-1] < sizes[0] / 4


@pytest.mark.slow
def test_the_users_checkpoints_stay_as_they_are():
    def fn(params, batch):
        body = jax.checkpoint(losses.layer, policy=jax.checkpoint_policies.dots_saveable)
        return losses.scanned(params, batch, body).mean()

    def peak(fn):
        return estimate.total(estimate.at_peak(jax.make_jaxpr(jax.grad(fn))(*args)))

    args = make_params(8), make_batch(2)
    assert peak(rewritten(fn, args, "all")) == pytest.approx(peak(fn), rel=0.02)


@pytest.mark.slow
def test_layers_in_nested_loops_are_recomputed_one_by_one():
    def peak(groups):
        def fn(stack, x):
            def group(x, stack):
                return jax.lax.scan(lambda x, p: (losses.layer(x, p), None), x, stack)

            grouped = jax.tree.map(lambda w: w.reshape(groups, -1, *w.shape[1:]), stack)
            return jax.lax.scan(group, x, grouped)[0].mean()

        args = make_params(12)["layers"], normal(0, 2, 48, losses.WIDTH)
        lean = jax.grad(rewritten(fn, args, "all"))
        return estimate.total(estimate.at_peak(jax.make_jaxpr(lean)(*args)))

    assert peak(2) < 1.2 * peak(12)


@pytest.mark.slow
def test_a_callback_in_a_backward_rule_still_runs():
    seen = []
    tapped = with_backward_rule(lambda grad: jax.debug.callback(seen.append, grad.sum()) or grad)
    fn, *args = on_logits(lambda z, y, _: cross_entropy(tapped(z), y).mean(), 1, 67)
    jax.block_until_ready(jax.jit(jax.grad(rewritten(fn, args, tile_bytes=10_000)))(*args))
    jax.effects_barrier()
    assert len(seen) == 1


@pytest.mark.slow
def test_effects_happen_once():
    seen = []

    def loss(params, batch, key):
        def body(x, p):
            jax.debug.callback(lambda _: seen.append(1), x[0, 0, 0])
            return losses.layer(x, p)

        return (losses.scanned(params, batch, body) ** 2).mean(), {}

    check(loss, devices=1, recompute="all", tile_bytes=4096)
    jax.effects_barrier()
    assert len(seen) == 2 * losses.LAYERS  # Those of the step, and those of plain JAX.


@pytest.mark.everywhere
@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (losses.decoder, {"recompute": "all", "shard_params": True}),
        (losses.unrolled_with_dropout, {"recompute": "elementwise", "accumulate": 2}),
        (losses.unrolled_with_dropout, {"recompute": "wide", "shard_params": True}),
        (losses.decoder, {"shard_params": True, "accumulate": 2, "memory": "1GiB"}),
    ],
)
def test_a_step_equals_one_device(loss, options):
    check(loss, rows=(7,), params=make_params(2), tile_bytes=8192, **options)


def centred(params, batch, key):
    h = losses.scanned(params, batch)
    h = losses.layer(h - h.mean((0, 1)), jax.tree.map(lambda w: w[0], params["layers"]))
    return cross_entropy((h - h.mean((0, 1))) @ params["head"], batch["next"]).mean(), {}


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [1, 2])
def test_statistics_of_the_batch_stay_global(accumulate):
    check(centred, rows=(7,), recompute="all", tile_bytes=8192, accumulate=accumulate)


@pytest.mark.slow
def test_a_sparse_table_is_still_reduced_by_rows():
    def loss(params, batch, key):
        h = jnp.tanh(params["head"].T[batch["next"]] @ params["wide"])
        return (h * params["table"][batch["tokens"]]).sum(-1).mean(), {}

    params = {"head": make_params()["head"], "wide": normal(0, 8, 64), "table": normal(1, 200, 64)}
    options = {"recompute": "all", "tile_bytes": 512, "sparse": ["table"]}
    step, state = check(loss, tokens=6, params=params, **options)
    assert re.search(r"lazy .*table", repr(step.explain(state, make_batch(4, 6))))


@pytest.mark.slow
def test_a_loss_under_plain_jit_is_recomputed_too():
    def loss(params, batch, key):
        h = losses.scanned(params, batch)
        return sum((row**2).mean() for row in h) / len(h), {}

    with pytest.warns(UserWarning, match="plain jit"):
        steps = [check(loss, recompute=x, params=make_params(8)) for x in (False, "all")]
    written, lean = (step.explain(state, make_batch(4)).peak_bytes for step, state in steps)
    assert lean < written / 2
