"""cuDNN's attention under a token mean: JAX's own primitives, with plain attention as kernel."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused

import dpjax
from benchmarks.gpu import cudnn
from tests.oracle import mesh_of, normal, spread

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TOKENS, HEADS, HEAD, VOCABULARY = 6, 4, 8, 11
WIDTH = HEADS * HEAD
TOLERANCE = 0.02
"""Of each gradient's norm. Rounding to bfloat16 comes to a third of this."""
KEY = jax.random.key(5)
attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")


def shared_bias(p):
    return p["bias"].astype(jnp.bfloat16)


def own_bias(p, batch):
    return (p["bias"] * batch["slope"][:, None, None, None]).astype(jnp.bfloat16)


def heads_first(attend, q, k, v, p, batch):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return fused.dot_product_attention(q, k, v, scale=0.3, qkv_layout="BNTH").swapaxes(1, 2)


# These take the attention function, its three operands, the layer's parameters and the batch.
PUBLIC = {
    "plain": lambda f, q, k, v, p, b: f(q, k, v),
    "causal": lambda f, q, k, v, p, b: f(q, k, v, is_causal=True),
    "window": lambda f, q, k, v, p, b: f(q, k, v, is_causal=True, local_window_size=(2, 0)),
    "mask per row": lambda f, q, k, v, p, b: f(q, k, v, mask=b["visible"]),
    "shared bias": lambda f, q, k, v, p, b: f(q, k, v, shared_bias(p)),
    "bias per row": lambda f, q, k, v, p, b: f(q, k, v, own_bias(p, b)),
    "shared bias and mask": lambda f, q, k, v, p, b: f(q, k, v, shared_bias(p), b["visible"]),
    "lengths": lambda f, q, k, v, p, b: f(
        q, k, v, is_causal=True, query_seq_lengths=b["length"], key_value_seq_lengths=b["length"]
    ),
    # JAX fills in the queries' lengths: an operand with rows that no data flows into.
    "key lengths": lambda f, q, k, v, p, b: f(q, k, v, key_value_seq_lengths=b["length"]),
    "grouped heads": lambda f, q, k, v, p, b: f(q, k[:, :, :2], v[:, :, :2]),
}
KERNELS = PUBLIC | {
    "heads first": heads_first,
    "kernel dropout": lambda f, q, k, v, p, b: fused.dot_product_attention(
        q, k, v, scale=0.3, dropout_rate=0.1
    ),
}
VARIANTS = [*KERNELS, "dropout", "scanned"]


def make_params():
    shapes = {"qkv": (WIDTH, 3 * WIDTH), "out": (WIDTH, WIDTH)}
    layers = {name: normal(1, 2, *shape) / WIDTH**0.5 for name, shape in shapes.items()}
    return {
        "table": normal(2, VOCABULARY, WIDTH),
        "layers": layers | {"bias": normal(3, 2, 1, HEADS, TOKENS, TOKENS)},
        "head": normal(4, WIDTH, VOCABULARY) / WIDTH**0.5,
    }


def make_batch(rows):
    """The rows get shorter, so a mean of the devices' own token means is far off."""
    rng = np.random.default_rng(rows)
    ids, targets = rng.integers(VOCABULARY, size=(2, rows, TOKENS), dtype=np.int32)
    return {
        "ids": ids,
        "targets": targets,
        "length": np.linspace(TOKENS, 2, rows).astype(np.int32),
        "visible": (rng.random((rows, 1, TOKENS, TOKENS)) < 0.6) | np.eye(TOKENS, dtype=bool),
        "slope": normal(5, rows),
    }


def token_mean(variant, params, batch, key, attend=attend):
    """Only attention is in bfloat16. "scanned" has two layers, dropout and a shared bias."""
    kernel = KERNELS[{"dropout": "causal", "scanned": "shared bias"}.get(variant, variant)]

    def dropout(x, key):
        return x if variant in KERNELS else x * jax.random.bernoulli(key, 0.7, x.shape) / 0.7

    def layer(x, own):
        p, (before, after) = own
        qkv = (dropout(x, before) @ p["qkv"]).reshape(*x.shape[:2], 3, HEADS, HEAD)
        h = kernel(attend, *jnp.unstack(qkv.astype(jnp.bfloat16), axis=2), p, batch)
        return x + dropout(h.astype(x.dtype).reshape(x.shape) @ p["out"], after), None

    x, stack = params["table"][batch["ids"]], (params["layers"], jax.random.split(key, (2, 2)))
    if variant == "scanned":
        x, _ = jax.lax.scan(jax.checkpoint(layer), x, stack)
    else:
        x, _ = layer(x, jax.tree.map(lambda leaf: leaf[0], stack))
    losses = optax.softmax_cross_entropy_with_integer_labels(x @ params["head"], batch["targets"])
    real = jnp.arange(TOKENS) < batch["length"][:, None]
    return (losses * real).sum() / real.sum()


def plainly(variant, batch, **how):
    objective = functools.partial(token_mean, variant, **how)
    return jax.jit(jax.value_and_grad(objective))(make_params(), batch, KEY)


def assert_matches(actual, expected):
    """Each is a loss and its gradients."""

    def check(path, a, b):
        error, size = np.linalg.norm(np.asarray(a) - b), np.linalg.norm(b)
        assert error <= TOLERANCE * size, f"{jax.tree_util.keystr(path)}: {error} of {size}"

    np.testing.assert_allclose(actual[0], expected[0], rtol=2e-3)
    jax.tree.map_with_path(check, actual[1], jax.device_get(expected[1]))


def assert_kernel_rows(calls, most):
    assert {call.backward for call in calls} == {False, True}
    assert max(call.rows for call in calls) <= most


@pytest.fixture
def calls():
    with cudnn.on_cpu() as calls:
        yield calls


def check(calls, variant, devices, rows, accumulate=1):
    def loss_fn(params, batch, ctx):
        return token_mean(variant, params, batch, ctx.key)

    batch, options = make_batch(rows), {"mesh": mesh_of(devices), "accumulate": accumulate}
    output, grads = dpjax.value_and_grad(loss_fn, **options)(make_params(), batch, key=KEY)
    init, step = dpjax.make_train_step(loss_fn, optax.sgd(1.0), **options)
    assert "all_gather" not in step.lower(jax.eval_shape(init, make_params()), batch).as_text()
    assert_kernel_rows(calls, math.ceil(rows / (devices * accumulate)))
    assert_matches((output.loss, grads), plainly(variant, batch))


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_is_exact_and_split_on_a_padded_batch(calls, variant):
    check(calls, variant, 3, 13)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["scanned", "lengths"])
@pytest.mark.parametrize(("devices", "rows"), [(4, 13), (4, 16), (3, 16)])
def test_other_numbers_of_devices_and_rows(calls, variant, devices, rows):
    check(calls, variant, devices, rows)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["scanned", "bias per row"])
def test_micro_batches(calls, variant):
    check(calls, variant, 3, 13, accumulate=2)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["shared bias", "bias per row"])
def test_one_row_on_each_device(calls, variant):
    """There a shared bias has the shape of a device's own."""
    check(calls, variant, 4, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "devices", "rows"), [("scanned", 4, 13), ("mask per row", 4, 16)]
)
def test_sharded_parameters(calls, variant, devices, rows):
    init, step = dpjax.make_train_step(
        lambda params, batch, ctx: token_mean(variant, params, batch, ctx.extra),
        optax.sgd(1.0),
        mesh=mesh_of(devices),
        shard_params=True,
    )
    batch = make_batch(rows)
    state, metrics = step(init(make_params()), batch, KEY)
    assert not state.params["layers"]["qkv"].is_fully_replicated
    assert_kernel_rows(calls, math.ceil(rows / devices))
    grads = jax.tree.map(np.subtract, make_params(), jax.device_get(state.params))
    assert_matches((metrics["loss"], grads), plainly(variant, batch))


@pytest.mark.slow
@pytest.mark.parametrize("variant", PUBLIC)
def test_the_cpu_kernel_is_jaxs_plain_attention(calls, variant):
    batch = make_batch(5)
    expected = plainly(variant, batch, attend=jax.nn.dot_product_attention)
    assert not calls
    assert_matches(plainly(variant, batch), expected)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["lengths", "shared bias", "bias per row"])
def test_the_cpu_kernel_runs_under_a_sharded_jit(calls, variant):
    batch = make_batch(12)
    actual = plainly(variant, spread(batch, mesh_of(4)))
    assert_kernel_rows(calls, 3)
    assert_matches(actual, plainly(variant, batch))


@pytest.mark.slow
def test_the_cpu_kernel_runs_under_shard_map(calls):
    batch, mesh = make_batch(12), mesh_of(4)
    q, k, v = jnp.asarray(normal(0, 3, 12, TOKENS, HEADS, HEAD), jnp.bfloat16)

    def total(attend, q, k, v, batch):
        return jnp.sin(PUBLIC["lengths"](attend, q, k, v, None, batch).astype(float)).sum(1)

    def differentiate(fn):
        found = jax.jit(jax.value_and_grad(lambda qkv: fn(*qkv, batch).sum()))((q, k, v))
        return jax.tree.map(lambda x: x.astype(float), found)

    # In jax 0.10.0 the kernel's results forget that they vary by device.
    specs = {"in_specs": jax.P("data"), "out_specs": jax.P("data"), "check_vma": False}
    actual = differentiate(jax.shard_map(functools.partial(total, attend), mesh=mesh, **specs))
    assert_kernel_rows(calls, 3)
    assert_matches(actual, differentiate(functools.partial(total, jax.nn.dot_product_attention)))
