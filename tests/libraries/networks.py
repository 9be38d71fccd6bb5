"""Networks in Haiku, Equinox and Flax Linen."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.libraries.cases import (
    CLASSES,
    FEATURES,
    VOCABULARY,
    Cases,
    filled,
    images,
    sentences,
    series,
    table,
)

cases = Cases()
entropy = optax.softmax_cross_entropy_with_integer_labels


def shapes_from(init, make_batch):
    return jax.eval_shape(init, jax.random.key(0), make_batch(np.random.default_rng(0), 2))


def from_haiku(forward, make_batch):
    """`forward(batch)` is the loss. Its state, if it has any, starts at zero."""
    import haiku as hk

    model = hk.transform_with_state(forward)
    params, state = shapes_from(model.init, make_batch)
    state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), state)
    return filled(params), lambda p, batch, key: model.apply(p, state, key, batch)[0]


@cases.on(table)
def haiku_mlp_with_dropout():
    import haiku as hk

    def forward(batch):
        logits = hk.nets.MLP([7, 7, CLASSES])(batch["x"], 0.3, hk.next_rng_key())
        labels = jax.nn.one_hot(batch["label"], CLASSES)
        return -jnp.sum(labels * jax.nn.log_softmax(logits)) / labels.shape[0]

    return from_haiku(forward, table)


@cases.on(images)
def haiku_batch_norm():
    import haiku as hk

    def forward(batch):
        h = hk.Conv2D(5, 2, with_bias=False)(batch["image"])
        h = jax.nn.relu(hk.BatchNorm(True, True, 0.9)(h, is_training=True))
        h = hk.Flatten()(hk.max_pool(h, (2, 2, 1), (2, 2, 1), "VALID"))
        return entropy(hk.Linear(CLASSES)(h), batch["label"]).mean()

    return from_haiku(forward, images)


@cases.on(sentences)
def haiku_time_major_lstm():
    import haiku as hk

    def forward(batch):
        core, tokens = hk.LSTM(4), batch["tokens"].T
        start = core.initial_state(tokens.shape[1])
        h, _ = hk.dynamic_unroll(core, hk.Embed(VOCABULARY, 5)(tokens), start)
        losses = entropy(hk.BatchApply(hk.Linear(VOCABULARY))(h), batch["targets"].T)
        return jnp.mean(losses, where=batch["mask"].T)

    return from_haiku(forward, sentences)


@cases.on(sentences)
def haiku_stacked_attention():
    """Dropout inside a scan over layers."""
    import haiku as hk

    def forward(batch):
        def block(h):
            attention = hk.MultiHeadAttention(2, 2, w_init=jnp.zeros, model_size=5)
            x = hk.LayerNorm(-1, True, True)(h)
            x = attention(x, x, x, batch["mask"][:, None, None])
            return h + hk.dropout(hk.next_rng_key(), 0.2, x)

        h = hk.layer_stack(2)(block)(hk.Embed(VOCABULARY, 5)(batch["tokens"]))
        return entropy(hk.Linear(CLASSES)(h[:, 0]), batch["label"]).mean()

    return from_haiku(forward, sentences)


@cases.on(table)
def haiku_vector_quantizer():
    """The codebook's perplexity is a statistic of the whole batch."""
    import haiku as hk

    def forward(batch):
        out = hk.nets.VectorQuantizer(2, 7, 0.25)(hk.Linear(2)(batch["x"]), is_training=True)
        error = jnp.mean((hk.Linear(FEATURES)(out["quantize"]) - batch["x"]) ** 2)
        return error / jnp.var(batch["x"]) + out["loss"] - 0.1 * out["perplexity"]

    return from_haiku(forward, table)


def from_equinox(make_model, loss):
    """`make_model(key)` is a tree of modules, and `loss` takes that tree."""
    import equinox as eqx

    model = eqx.filter_eval_shape(make_model, jax.random.key(0))
    shapes, static = eqx.partition(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    return filled(shapes), lambda p, batch, key: loss(eqx.combine(p, static), batch, key)


@cases.on(table)
def equinox_mlp():
    import equinox as eqx

    @eqx.filter_jit
    def loss(model, batch, key):
        return jnp.mean((jax.vmap(model)(batch["x"]) - batch["y"]) ** 2)

    return from_equinox(lambda key: eqx.nn.MLP(FEATURES, 2, 7, 2, key=key), loss)


@cases.on(table)
def equinox_error_if():
    """Checks of the whole batch and of each row. A row of zeros would fail both."""
    import equinox as eqx

    def loss(model, batch, key):
        def one(x, y):
            x = eqx.error_if(x, jnp.all(x == 0), "an empty row")
            return jnp.sum((model(x) - y) ** 2)

        weight = eqx.error_if(batch["weight"], batch["weight"] <= 0, "weights must be positive")
        return jnp.mean(weight * jax.vmap(one)(batch["x"], batch["y"]))

    return from_equinox(lambda key: eqx.nn.MLP(FEATURES, 2, 7, 1, key=key), loss)


@cases.on(table)
def equinox_batch_norm():
    """Its statistics are a `pmean` over the named axis of a `vmap`."""
    import equinox as eqx

    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(7, axis_name="batch", mode="batch")
    state = jax.device_get(state)

    def make_model(key):
        first = eqx.nn.Linear(FEATURES, 7, use_bias=False, key=key)
        last = eqx.nn.Linear(7, CLASSES, key=key)
        return eqx.nn.Sequential([first, norm, eqx.nn.Lambda(jnp.tanh), last])

    def loss(model, batch, key):
        call = jax.vmap(model, in_axes=(0, None), out_axes=(0, None), axis_name="batch")
        logits, _ = call(batch["x"], state)
        return entropy(logits, batch["label"]).mean()

    return from_equinox(make_model, loss)


@cases.on(series)
def equinox_attention_with_a_key_for_each_row():
    import equinox as eqx

    def make_model(key):
        attention = eqx.nn.MultiheadAttention(2, 2, qk_size=4, dropout_p=0.2, key=key)
        return attention, eqx.nn.Dropout(0.3), eqx.nn.Linear(2, 2, key=key)

    def loss(model, batch, key):
        attention, dropout, head = model

        def one(x, key):
            first, second = jax.random.split(key)
            return head(dropout(x + attention(x, x, x, key=first), key=second).mean(0))

        keys = jax.random.split(key, len(batch["x"]))
        return optax.huber_loss(jax.vmap(one)(batch["x"], keys), batch["y"]).mean()

    return from_equinox(make_model, loss)


@cases.on(series)
def equinox_checkpointed_gru():
    import equinox as eqx

    def loss(cell, batch, key):
        def one(xs):
            step = eqx.filter_checkpoint(lambda h, x: (cell(x, h), None))
            return jax.lax.scan(step, jnp.zeros(2), xs)[0]

        return jnp.sqrt(jnp.mean((jax.vmap(one)(batch["x"]) - batch["y"]) ** 2))

    return from_equinox(lambda key: eqx.nn.GRUCell(2, 2, key=key), loss)


@cases.on(table)
def equinox_gradient_penalty():
    """A Wasserstein critic, whose loss holds a gradient at random points between the rows."""
    import equinox as eqx

    def loss(critic, batch, key):
        real, fake = batch["x"], batch["view"]
        share = jax.random.uniform(key, (len(real), 1))
        slopes = jax.vmap(eqx.filter_grad(critic))(share * real + (1 - share) * fake)
        penalty = jnp.mean((jnp.linalg.norm(slopes, axis=1) - 1) ** 2)
        return jax.vmap(critic)(fake).mean() - jax.vmap(critic)(real).mean() + penalty

    return from_equinox(lambda key: eqx.nn.MLP(FEATURES, "scalar", 7, 1, jnp.tanh, key=key), loss)


def from_linen(forward, make_batch):
    """`forward(module, batch)` is the loss, and the body of a compact module."""
    import flax.linen as nn

    class Model(nn.Module):
        @nn.compact
        def __call__(self, batch):
            return forward(self, batch)

    state = filled(shapes_from(Model().init, make_batch))
    params = state.pop("params")

    def loss(params, batch, key):
        variables = {"params": params, **state}
        return Model().apply(variables, batch, rngs={"dropout": key}, mutable=list(state))[0]

    return params, loss


@cases.on(images)
def linen_residual_block():
    """BatchNorm and stochastic depth."""
    import flax.linen as nn

    def forward(module, batch):
        x = batch["image"]
        h = nn.BatchNorm(use_running_average=False)(nn.Conv(2, (2, 2), use_bias=False)(x))
        h = x + nn.Dropout(0.3, broadcast_dims=(1, 2, 3), deterministic=False)(nn.silu(h))
        h = nn.avg_pool(h, (2, 2), (2, 2)).reshape(len(h), -1)
        return entropy(nn.Dense(CLASSES)(h), batch["label"]).mean()

    return from_linen(forward, images)


@cases.on(sentences)
def linen_decoder():
    """Dropout, tied embeddings and a mean over tokens."""
    import flax.linen as nn

    def forward(module, batch):
        embed, mask = nn.Embed(VOCABULARY, 8), batch["mask"]
        attention = nn.MultiHeadDotProductAttention(
            2, dropout_rate=0.2, broadcast_dropout=False, deterministic=False
        )
        h = embed(batch["tokens"])
        h += attention(nn.RMSNorm()(h), mask=nn.make_causal_mask(batch["tokens"]))
        logits = embed.attend(nn.Dropout(0.1, deterministic=False)(h))
        return (entropy(logits, batch["targets"]) * mask).sum() / mask.sum()

    return from_linen(forward, sentences)


@cases.on(sentences)
def linen_bidirectional_rnn():
    import flax.linen as nn

    def forward(module, batch):
        rnn = nn.Bidirectional(nn.RNN(nn.GRUCell(2)), nn.RNN(nn.SimpleCell(2)))
        h = rnn(nn.Embed(VOCABULARY, 5)(batch["tokens"]), seq_lengths=batch["mask"].sum(1))
        pooled = h.mean(1, where=batch["mask"][..., None])
        return entropy(nn.Dense(CLASSES)(pooled), batch["label"]).mean()

    return from_linen(forward, sentences)


@cases.on(table)
def linen_experts_with_a_capacity():
    """Earlier rows fill an expert, and a second term balances the load."""
    import flax.linen as nn

    def forward(module, batch):
        x, experts = batch["x"], 2
        gates = nn.softmax(nn.Dense(experts)(x))
        chosen = nn.one_hot(gates.argmax(1), experts)
        slots = nn.one_hot(chosen.cumsum(0) * chosen - 1, len(x) // experts)
        stacked = nn.vmap(nn.Dense, variable_axes={"params": 0}, split_rngs={"params": True})
        out = stacked(2)(jnp.einsum("bec,bd->ecd", slots, x))
        y = jnp.einsum("bec,be,ecd->bd", slots, gates, out)
        return jnp.mean((y - batch["y"]) ** 2) + experts * gates.mean(0) @ chosen.mean(0)

    return from_linen(forward, table)


@cases.on(table)
def linen_experts_by_ragged_dot():
    import flax.linen as nn

    def forward(module, batch):
        gates = nn.softmax(nn.Dense(CLASSES)(batch["x"]))
        kernels = module.param("kernels", nn.initializers.normal(), (CLASSES, FEATURES, 2))
        chosen = gates.argmax(1)
        order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=CLASSES)
        y = jax.lax.ragged_dot(batch["x"][order], kernels, sizes)[jnp.argsort(order)]
        return jnp.mean((y * gates.max(1, keepdims=True) - batch["y"]) ** 2)

    return from_linen(forward, table)
