"""Accumulation in stages, where micro-batches need each other's sums or rows."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from dpjax._jaxpr.work import multiplications
from tests.loss.one_device import assert_exact
from tests.oracle import assert_close, mesh_of, mine, normal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def embed(layers, x, key):
    for w, own in zip(layers[:-1], jax.random.split(key, len(layers)), strict=False):
        x = jax.nn.gelu(x @ w)
        x = jnp.where(jax.random.bernoulli(own, 0.9, x.shape), x / 0.9, 0)
    z = x @ layers[-1]
    return z / jnp.linalg.norm(z, axis=1, keepdims=True)


def embeddings(params, batch, key):
    return map(embed, params, batch, jax.random.split(key))


def one_direction(params, batch, key):
    a, b = embeddings(params, batch, key)
    return cross_entropy(10 * a @ b.T, jnp.arange(len(a))).mean()


def clip(params, batch, key):
    a, b = embeddings(params, batch, key)
    scores, labels = 10 * a @ b.T, jnp.arange(len(a))
    return (cross_entropy(scores, labels).mean() + cross_entropy(scores.T, labels).mean()) / 2


def simclr(params, batch, key):
    z, n = embed(params[0], jnp.concatenate(batch), key), len(batch[0])
    scores = jnp.where(jnp.eye(2 * n, dtype=bool), -1e9, 10 * z @ z.T)
    return cross_entropy(scores, (jnp.arange(2 * n) + n) % (2 * n)).mean()


CONTRASTIVE = [one_direction, clip, simclr]


def towers(*widths):
    pairs = list(itertools.pairwise(widths))
    return [
        [normal(10 * side + i, a, b) / a**0.5 for i, (a, b) in enumerate(pairs)] for side in (0, 1)
    ]


def pairs_of(rows, width):
    return normal(20, rows, width), normal(21, rows, width)


def built(loss, devices, **options):
    return dpjax.value_and_grad(
        lambda p, b, ctx: loss(p, b, ctx.key), mesh=mesh_of(devices), **options
    )


def work(jaxpr):
    """XLA's own count takes a loop as one round, so this reads the products from the trace."""
    return sum(map(multiplications, jaxpr.eqns))


def costs(loss, params, batch, devices, **options):
    """The multiplications of one device, and the bytes of its temporary arrays."""
    fn = built(loss, devices, **options)
    traced = jax.jit(lambda p, b: fn(p, b, key=jax.random.key(0))).trace(params, batch)
    return work(traced.jaxpr), traced.lower().compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize("loss", CONTRASTIVE)
def test_4096_rows_in_16_micro_batches(loss, record_property):
    params, batch, key = towers(64, 1024, 1024, 64), pairs_of(4096, 64), jax.random.key(0)
    expected = jax.jit(jax.value_and_grad(loss))(params, batch, key)
    output, grads = built(loss, 2, accumulate=16)(params, batch, key=key)
    assert_close((output.loss, grads), expected)
    staged, whole = (costs(loss, params, batch, 2, accumulate=n) for n in (16, 1))
    products, memory = np.divide(staged, whole)
    record_property("summary", f"{loss.__name__}: {products:.2f}x FLOPs, {memory:.2f}x memory")
    # The maximum and the sum of the columns each take a stage, which computes the scores again.
    assert products <= (1.42 if loss is clip else 1.4) and memory <= 0.25


@pytest.mark.slow
@pytest.mark.everywhere
@pytest.mark.parametrize("options", [{"shard_params": True}, {"shard_optimizer": True}], ids=str)
def test_with_sharded_state(options):
    params, batch = towers(6, 24, 6), pairs_of(13, 6)
    init, step = dpjax.make_train_step(
        lambda p, b: clip(p, b, jax.random.key(0)),
        optax.sgd(1.0),
        mesh=mesh_of(3),
        accumulate=2,
        **options,
    )
    state, _ = step(init(params), mine(batch))
    grads = jax.jit(jax.grad(clip))(params, batch, jax.random.key(0))
    whole = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh_of(3), jax.P()))(state.params)
    assert_close(whole, jax.tree.map(np.subtract, params, grads), 1e-4)


@pytest.mark.slow
def test_recomputed_layers_keep_no_activations_for_other_micro_batches():
    def loss(w, x):
        for layer in w:
            x += jax.nn.relu(x @ layer)
        z = x.max(1)
        return cross_entropy(z[:, :32] @ z[:, 32:].T, jnp.arange(len(z))).mean()

    w, x = np.zeros((6, 64, 64), np.float32), np.zeros((1024, 128, 64), np.float32)
    init, step = dpjax.make_train_step(
        loss, optax.sgd(1.0), mesh=mesh_of(2), accumulate=64, recompute="all"
    )
    memory = step.lower(init(w), x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < x.nbytes / 2 / 2  # Half of one layer's on a device.


def normalised_layers(count):
    def loss(w, x, _):
        for _ in range(count):
            x = x @ w
            x = jnp.tanh((x - x.mean(0)) * jax.lax.rsqrt((x**2).mean(0) + 0.1))
        return (x**3).mean()

    return loss


def test_a_few_batch_norms_are_exact_and_one_in_every_layer_is_refused():
    assert_exact(normalised_layers(2), accumulate=2)
    with pytest.raises(ValueError, match=r"accumulate=2: .*test_stages\.py:\d+.*over 3 times"):
        assert_exact(normalised_layers(12), accumulate=2)


@pytest.mark.slow
def test_a_checkpointed_loss_and_a_maximum_that_flows_back():
    def loss(w, x, _):
        h = jnp.tanh(x @ w)
        return ((h / h.max(0)) @ h.T).var()

    assert_exact(jax.checkpoint(loss), accumulate=3)


@pytest.mark.slow
def test_booleans_are_gathered_too():
    def loss(w, x, _):
        h = x @ w
        return jax.nn.logsumexp(jnp.where(x[:, 0] > 0, h @ h.T, -1e9), 1).mean()

    assert_exact(loss, accumulate=2)


def test_a_print_runs_once_for_each_micro_batch():
    seen = []

    def loss(w, x):
        h = w * x
        jax.debug.callback(seen.append, h)
        return ((h - h.mean()) ** 2).mean()

    dpjax.value_and_grad(loss, mesh=mesh_of(2), accumulate=3)(1.0, np.arange(12.0))
    jax.effects_barrier()
    assert sorted(np.concatenate(seen)) == list(range(12))


def test_an_early_weight_sees_the_state_that_micro_batches_pass_on():
    """In float16 the total weight is needed before the backward pass."""

    def loss(w, x, ctx):
        losses = (w.astype(jnp.float16) * x.astype(jnp.float16)).astype(float)
        return dpjax.Output(
            losses, jnp.full(x.shape, ctx.model_state), model_state=2 * ctx.model_state
        )

    fn = dpjax.value_and_grad(loss, mesh=mesh_of(1), accumulate=3, global_batch=False)
    _, grad = fn(1.0, np.float32([8, 4, 2]), model_state=1.0)
    assert grad == pytest.approx(24 / 7, rel=1e-3)
