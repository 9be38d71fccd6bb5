"""Losses with wide values, written the obvious way, and the check against one device."""

import jax
import numpy as np
import optax

import dpjax
from tests.oracle import assert_close, mesh_of, mine, normal

TOKENS, WIDTH, VOCABULARY, LAYERS = 48, 8, 200, 3
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def make_params(layers=LAYERS):
    shapes = {
        "table": (VOCABULARY, WIDTH),
        "head": (WIDTH, VOCABULARY),
        "teacher": (WIDTH, VOCABULARY),
        "bias": (VOCABULARY,),
    }
    params = {name: normal(i, *shape) / 3 for i, (name, shape) in enumerate(shapes.items())}
    shapes = {"qkv": (3, WIDTH, WIDTH), "up": (2, WIDTH, 48), "down": (48, WIDTH)}
    stack = {name: normal(9 + len(x), layers, *x) / 4 for name, x in shapes.items()}
    return params | {"layers": stack}


def make_batch(rows, tokens=TOKENS, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "tokens": rng.integers(VOCABULARY, size=(rows, tokens), dtype=np.int32),
        "next": rng.integers(VOCABULARY, size=(rows, tokens), dtype=np.int32),
        "real": np.arange(tokens) < np.linspace(tokens, 3, rows)[:, None],
    }


def layer(x, p, mask=None, key=None):
    q, k, v = ((x @ w).reshape(*x.shape[:2], 2, -1) for w in p["qkv"])
    x += jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True).reshape(x.shape)
    h = jax.nn.relu(x @ p["up"][0]) * (x @ p["up"][1])
    if key is not None:
        h *= jax.random.bernoulli(key, 0.8, h.shape)
    return x + h @ p["down"] / 4


def scanned(params, batch, body=layer):
    x = params["table"][batch["tokens"]]
    return jax.lax.scan(lambda x, p: (body(x, p), None), x, params["layers"])[0]


def unrolled(params, batch, key=None):
    x, mask = params["table"][batch["tokens"]], batch["real"][:, None, None, :]
    for i in range(len(params["layers"]["down"])):
        own = jax.tree.map(lambda w, i=i: w[i], params["layers"])
        x = layer(x, own, mask, None if key is None else jax.random.fold_in(key, i))
    return x


def token_mean(values, batch):
    return (values * batch["real"]).sum() / batch["real"].sum()


def decoder(params, batch, key):
    """With a tied table, a mask, a z-loss and metrics."""
    logits = scanned(params, batch) @ params["table"].T + params["bias"]
    losses = cross_entropy(logits, batch["next"]) + 0.01 * jax.nn.logsumexp(logits, -1) ** 2
    accuracy = token_mean(logits.argmax(-1) == batch["next"], batch)
    return token_mean(losses, batch), {"accuracy": accuracy, "largest": logits.max()}


def unrolled_with_dropout(params, batch, key):
    logits = unrolled(params, batch, key) @ params["head"]
    return token_mean(cross_entropy(logits, batch["next"]), batch), {}


def check(loss, devices=2, rows=(4,), tokens=TOKENS, tolerance=2e-5, params=None, **options):
    """Trains with SGD on batches of each of `rows`, as one device does. Returns the step."""
    params = make_params() if params is None else params
    init, step = dpjax.make_train_step(
        lambda p, b, ctx: loss(p, b, ctx.key), optax.sgd(0.5, 0.5), mesh=mesh_of(devices), **options
    )
    state, optimizer = init(params), optax.sgd(0.5, 0.5)
    moments, plain = optimizer.init(params), jax.jit(jax.value_and_grad(loss, has_aux=True))
    seed = jax.random.wrap_key_data(np.asarray(state.key))
    for number, count in enumerate(rows):
        batch = make_batch(count, tokens, number)
        (value, expected), grads = plain(params, batch, jax.random.fold_in(seed, number))
        updates, moments = optimizer.update(grads, moments)
        params = optax.apply_updates(params, updates)
        state, metrics = step(state, mine(batch))
        assert_close(metrics, {"loss": value, **expected}, 10 * tolerance)
    whole = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh_of(devices), jax.P()))
    assert_close(whole(state.params), params, tolerance)
    return step, state
