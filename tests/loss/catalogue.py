"""Losses as one-device scripts write them. None knows of devices, masks or dpjax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from tests.oracle import normal

TIME, WIDTH, CLASSES, VOCABULARY = 3, 4, 5, 300
cross_entropy = optax.softmax_cross_entropy_with_integer_labels

REDUCTIONS, COUPLED, COUPLED_BY_DATA = {}, {}, {}


def listed(table):
    return lambda fn: table.setdefault(fn.__name__, fn)


def make_params():
    shapes = {
        "w": (WIDTH, WIDTH),
        "head": (WIDTH, CLASSES),
        "layers": (2, WIDTH, WIDTH),
        "table": (VOCABULARY, WIDTH),
        "kernel": (2, 2, 1, CLASSES),
        "scale": (2,),
    }
    return {name: normal(i, *shape) / 2 for i, (name, shape) in enumerate(shapes.items())}


def make_batch(rows, seed=0):
    rng = np.random.default_rng(seed)
    # Later rows are shorter and larger, so no device's share looks like the whole.
    real = np.arange(TIME) < np.linspace(TIME + 0.9, 1, rows).astype(int)[:, None]
    return {
        "x": normal(seed + 1, rows, WIDTH) + np.float32(np.linspace(0, 1, rows))[:, None],
        "other": normal(seed + 2, rows, WIDTH),
        "y": normal(seed + 3, rows),
        "label": rng.integers(CLASSES, size=rows).astype(np.int32),
        "tokens": rng.integers(VOCABULARY, size=(rows, TIME)).astype(np.int32),
        "next": rng.integers(CLASSES, size=(rows, TIME)).astype(np.int32),
        "real": real,
        "image": normal(seed + 4, rows, 4, 4, 1),
        "pixels": rng.integers(CLASSES, size=(rows, 4, 4)).astype(np.int32),
    }


def hidden(p, x):
    return jnp.tanh(x @ p["w"])


def logits(p, x):
    return hidden(p, x) @ p["head"]


def value(p, x):
    return logits(p, x)[..., 0]


def token_losses(p, b):
    return cross_entropy(logits(p, p["table"][b["tokens"]]), b["next"])


def pixel_logits(p, b):
    dims = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(b["image"], p["kernel"], (1, 1), "SAME", None, None, dims)


def unit(z):
    return z / jnp.linalg.norm(z, axis=-1, keepdims=True)


def balance(gates):
    """The Switch Transformer's: the share of tokens times the mean gate, for each expert."""
    gates = gates.reshape(-1, gates.shape[-1])
    chosen = jax.nn.one_hot(gates.argmax(-1), gates.shape[-1])
    return gates.shape[-1] * (chosen.mean(0) * gates.mean(0)).sum()


# Language


@listed(REDUCTIONS)
def token_mean(p, b):
    return (token_losses(p, b) * b["real"]).sum() / b["real"].sum()


@listed(REDUCTIONS)
def token_mean_with_weight_decay(p, b):
    return token_mean(p, b) + 1e-2 * sum((p[name] ** 2).sum() for name in ("w", "head"))


@listed(REDUCTIONS)
def mean_where(p, b):
    return token_losses(p, b).mean(where=b["real"])


@listed(REDUCTIONS)
def flattened_tokens_picked_by_arange(p, b):
    log_p = jax.nn.log_softmax(logits(p, p["table"][b["tokens"]])).reshape(-1, CLASSES)
    picked = log_p[jnp.arange(len(log_p)), b["next"].ravel()]
    return -jnp.where(b["real"].ravel(), picked, 0).sum() / jnp.maximum(b["real"].sum(), 1)


@listed(REDUCTIONS)
def time_major_flattened(p, b):
    scores = logits(p, p["table"][b["tokens"].T]).reshape(-1, CLASSES)
    return jnp.average(cross_entropy(scores, b["next"].T.ravel()), weights=b["real"].T.ravel())


@listed(REDUCTIONS)
def recurrent_with_a_running_sum(p, b):
    def cell(carry, inputs):
        h, total, count = carry
        tokens, following, real = inputs
        h = hidden(p, h + p["table"][tokens])
        total += (cross_entropy(h @ p["head"], following) * real).sum()
        return (h, total, count + real.sum()), None

    start = jnp.zeros((len(b["tokens"]), WIDTH)), 0.0, 0
    (_, total, count), _ = lax.scan(cell, start, (b["tokens"].T, b["next"].T, b["real"].T))
    return total / count


@listed(REDUCTIONS)
def attention_with_z_loss(p, b):
    x = p["table"][b["tokens"]][:, :, None]
    x = jax.nn.dot_product_attention(hidden(p, x), x, x, is_causal=True)[:, :, 0]
    scores = logits(p, x)
    tokens = (cross_entropy(scores, b["next"]) * b["real"]).sum() / b["real"].sum()
    return tokens + 0.1 * (jax.nn.logsumexp(scores, -1) ** 2).mean()


@listed(REDUCTIONS)
def ctc(p, b):
    scores = logits(p, p["table"][b["tokens"]])
    labels = 1 + b["label"][:, None] % (CLASSES - 1)
    return optax.ctc_loss(scores, 1.0 - b["real"], labels, jnp.zeros(labels.shape)).mean()


@listed(REDUCTIONS)
def preferences_in_one_forward_pass(p, b):
    both = value(p, jnp.concatenate([b["x"], b["other"]]))
    return -jax.nn.log_sigmoid(both[: len(b["x"])] - both[len(b["x"]) :]).mean()


# Vision, detection and segmentation


@listed(REDUCTIONS)
def classification(p, b):
    features = nn.max_pool(nn.relu(pixel_logits(p, b)), (2, 2), (2, 2)).mean((1, 2))
    return cross_entropy(features, b["label"]).mean()


@listed(REDUCTIONS)
def class_weighted(p, b):
    log_p = jax.nn.log_softmax(logits(p, b["x"]))[np.arange(len(b["x"])), b["label"]]
    weights = jnp.arange(1.0, CLASSES + 1)[b["label"]]
    return -jnp.average(log_p, weights=weights)


@listed(REDUCTIONS)
def macro_average_by_segment_sum(p, b):
    losses = cross_entropy(logits(p, b["x"]), b["label"])
    counts = jnp.bincount(b["label"], length=CLASSES)
    return (jax.ops.segment_sum(losses, b["label"], CLASSES) / jnp.maximum(counts, 1)).mean()


@listed(REDUCTIONS)
def focal_and_boxes_over_positives(p, b):
    positive = b["pixels"] == 1
    scores = pixel_logits(p, b)
    focal = optax.sigmoid_focal_loss(scores[..., 0], positive, alpha=0.25).sum()
    boxes = (optax.huber_loss(scores[..., 1:], b["image"]).sum(-1) * positive).sum()
    return (focal + boxes) / jnp.clip(positive.sum(), 1)


@listed(REDUCTIONS)
def soft_dice(p, b):
    guess, truth = jax.nn.softmax(pixel_logits(p, b)), jax.nn.one_hot(b["pixels"], CLASSES)
    overlap = jnp.einsum("nhwc,nhwc->c", guess, truth)
    return 1 - ((2 * overlap + 1) / (guess.sum((0, 1, 2)) + truth.sum((0, 1, 2)) + 1)).mean()


@listed(REDUCTIONS)
def jaccard_under_remat_and_jit(p, b):
    @jax.checkpoint
    def loss(p, b):
        guess, truth = jax.nn.sigmoid(pixel_logits(p, b)[..., 0]).ravel(), b["pixels"].ravel() > 2
        both = jnp.vdot(guess, truth)
        return 1 - both / (guess.sum() + truth.sum() - both)

    return jax.jit(loss)(p, b)


@listed(REDUCTIONS)
def peak_signal_to_noise(p, b):
    error = ((pixel_logits(p, b)[..., :1] - b["image"]) ** 2).mean()
    return jnp.log10(error / abs(b["image"]).max() ** 2)


@listed(REDUCTIONS)
def gram_matrix_style(p, b):
    z = hidden(p, b["x"])
    return ((z.T @ z / len(z) - jnp.eye(WIDTH)) ** 2).sum()


@listed(REDUCTIONS)
def gradient_penalty(p, b):
    slopes = jax.vmap(jax.grad(value, 1), (None, 0))(p, (b["x"] + b["other"]) / 2)
    penalty = ((jnp.linalg.norm(slopes, axis=1) - 1) ** 2).mean()
    return value(p, b["other"]).mean() - value(p, b["x"]).mean() + penalty


@listed(REDUCTIONS)
def discriminator_with_constant_labels(p, b):
    n = len(b["x"])
    labels = jnp.concatenate([jnp.ones(n), jnp.zeros(n)])
    losses = optax.sigmoid_binary_cross_entropy(value(p, jnp.r_[b["x"], b["other"]]), labels)
    return jnp.average(losses, weights=1 + labels)


# Regression and ranking


@listed(REDUCTIONS)
def summed(p, b):
    return ((value(p, b["x"]) - b["y"]) ** 2).sum() / 16


@listed(REDUCTIONS)
def root_mean_square(p, b):
    return jnp.sqrt(((value(p, b["x"]) - b["y"]) ** 2).mean())


@listed(REDUCTIONS)
def relative_norm(p, b):
    return jnp.linalg.norm(value(p, b["x"]) - b["y"]) / jnp.linalg.norm(b["y"])


@listed(REDUCTIONS)
def worst_case(p, b):
    return abs(value(p, b["x"]) - b["y"]).max() - value(p, b["x"]).min()


@listed(REDUCTIONS)
def worst_token(p, b):
    return (hidden(p, p["table"][b["tokens"]]).sum(-1) ** 2).max(0).mean()


@listed(REDUCTIONS)
def tied_maximum(p, b):
    """Rows with one label tie, on several devices, and share the gradient."""
    slope = value(p, b["x"])
    return (p["head"][0, b["label"]] + (slope - lax.stop_gradient(slope))).max()


@listed(REDUCTIONS)
def learned_task_weights(p, b):
    tasks = jnp.stack([abs(value(p, b["x"]) - b["y"]).mean(), token_losses(p, b).mean()])
    return (tasks * jnp.exp(-p["scale"]) + p["scale"]).sum()


@listed(REDUCTIONS)
def unbiased_by_python_arithmetic(p, b):
    n, errors = len(b["y"]), value(p, b["x"]) - b["y"]
    return (errors**2).sum() / (n - 1) + n**-0.5 * errors.sum()


@listed(REDUCTIONS)
def triplets_that_are_active(p, b):
    anchor, near, far = jnp.split(hidden(p, jnp.concatenate([b["x"], -b["x"], b["other"]])), 3)
    losses = jax.nn.relu(((anchor - near) ** 2 - (anchor - far) ** 2).sum(1) + 0.2)
    return losses.sum() / ((losses > 0).sum() + 1e-6)


@listed(REDUCTIONS)
def listwise_ranking(p, b):
    scores = value(p, p["table"][b["tokens"]])
    ordered = jnp.take_along_axis(scores, jnp.argsort(-b["next"], axis=1), axis=1)
    return (lax.cumlogsumexp(ordered, 1, reverse=True) - ordered).sum(1).mean()


@listed(REDUCTIONS)
def chosen_by_cond(p, b):
    errors = value(p, b["x"]) - b["y"]
    return lax.cond(p["scale"][0] < 9, lambda: jnp.sqrt((errors**2).sum()), lambda: errors.max())


@listed(REDUCTIONS)
def row_by_row_with_a_solve(p, b):
    def one(x):
        return jnp.linalg.solve(jnp.outer(x, x) + 2 * jnp.eye(WIDTH), p["w"][0]) @ x

    return (lax.map(one, b["x"]) * jax.vmap(one)(b["other"])).mean()


# Reinforcement learning and mixtures of experts


def _ratio(p, b):
    return jnp.exp(-cross_entropy(logits(p, b["x"]), b["label"]) + 1.6)


def _clipped(ratio, advantages):
    return -jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages).mean()


@listed(REDUCTIONS)
def discounted_by_time_step(p, b):
    discounts = jnp.repeat(0.5 ** jnp.arange(TIME), len(b["x"]))
    return jnp.average(token_losses(p, b).T.ravel(), weights=discounts)


@listed(REDUCTIONS)
def ppo(p, b):
    log_p = jax.nn.log_softmax(logits(p, b["x"]))
    entropy = -(jnp.exp(log_p) * log_p).sum(-1).mean()
    critic = ((value(p, b["other"]) - b["y"]) ** 2).mean()
    return _clipped(_ratio(p, b), b["y"]) + 0.5 * critic - 0.01 * entropy


@listed(REDUCTIONS)
def q_learning(p, b):
    q = jnp.take_along_axis(logits(p, b["x"]), b["label"][:, None], 1).squeeze()
    target = b["y"] + 0.9 * lax.stop_gradient(logits(p, b["other"]).max(1))
    return optax.huber_loss(q, target).mean()


@listed(REDUCTIONS)
def expert_balance(p, b):
    return token_mean(p, b) + balance(jax.nn.softmax(logits(p, p["table"][b["tokens"]])))


@listed(REDUCTIONS)
def expert_balance_in_scanned_layers(p, b):
    def layer(x, w):
        gates = jax.nn.softmax(x @ w)
        return x + lax.top_k(gates, 2)[0].sum(-1, keepdims=True) * x, balance(gates)

    x, terms = lax.scan(jax.checkpoint(layer), p["table"][b["tokens"]], p["layers"])
    return cross_entropy(logits(p, x), b["next"]).mean() + terms.sum()


# Rows that see other rows, through the data alone


@listed(COUPLED_BY_DATA)
def normalised_advantages(p, b):
    return _clipped(_ratio(p, b), (b["y"] - b["y"].mean()) / (b["y"].std() + 1e-8))


@listed(COUPLED_BY_DATA)
def mixup_by_roll(p, b):
    x = 0.7 * b["x"] + 0.3 * jnp.roll(b["x"], 1, 0)
    labels = jax.nn.one_hot(b["label"], CLASSES)
    return optax.softmax_cross_entropy(logits(p, x), 0.7 * labels + 0.3 * labels[::-1]).mean()


@listed(COUPLED_BY_DATA)
def rows_divided_by_the_token_count(p, b):
    return (token_losses(p, b) * b["real"]).sum(1) / b["real"].sum() * len(b["real"])


@listed(COUPLED_BY_DATA)
def weighted_by_rank_and_position(p, b):
    ranks = jnp.argsort(jnp.argsort(b["y"])) + jnp.arange(len(b["y"]))
    return (ranks * value(p, b["x"])).sum() / ranks.sum()


@listed(COUPLED_BY_DATA)
def dropout_from_a_fixed_key(p, b):
    return value(p, b["x"] * jax.random.bernoulli(jax.random.key(1), 0.5, b["x"].shape)).mean()


# And through the parameters


@listed(COUPLED)
def flax_batch_norm(p, b):
    norm = nn.BatchNorm(use_running_average=False, use_bias=False, use_scale=False)
    x = norm.apply({}, pixel_logits(p, b), mutable="batch_stats")[0]
    return cross_entropy(x, b["pixels"]).mean()


@listed(COUPLED)
def batch_norm_in_scanned_layers(p, b):
    def layer(x, w):
        x = x @ w
        return jnp.tanh((x - x.mean(0)) * lax.rsqrt(x.var(0) + 0.1)), None

    return cross_entropy(lax.scan(jax.checkpoint(layer), b["x"], p["layers"])[0], b["label"] % 4)


@listed(COUPLED)
def clip_in_both_directions(p, b):
    scores = unit(logits(p, b["x"])) @ unit(logits(p, b["other"])).T * 3
    labels = jnp.arange(len(scores))
    return (cross_entropy(scores, labels).mean() + cross_entropy(scores.T, labels).mean()) / 2


@listed(COUPLED)
def simclr(p, b):
    n = len(b["x"])
    z = unit(logits(p, jnp.concatenate([b["x"], b["other"]])))
    log_p = jax.nn.log_softmax(jnp.where(jnp.eye(2 * n, dtype=bool), -1e9, 2 * z @ z.T))
    return -log_p[jnp.arange(2 * n), (jnp.arange(2 * n) + n) % (2 * n)].mean()


@listed(COUPLED)
def info_nce_bound(p, b):
    scores = hidden(p, b["x"]) @ hidden(p, b["other"]).T
    return -jnp.diag(jax.nn.log_softmax(scores)).mean() - np.log(len(scores))


@listed(COUPLED)
def all_pairs_ranking(p, b):
    scores = value(p, b["x"])
    better = b["y"][:, None] > b["y"][None]
    return (jax.nn.softplus(scores[None] - scores[:, None]) * better).sum() / better.sum()


@listed(COUPLED)
def hardest_half(p, b):
    losses = cross_entropy(logits(p, b["x"]), b["label"])
    return lax.top_k(losses, len(losses) // 2)[0].mean() + jnp.median(losses)


@listed(COUPLED)
def cox_partial_likelihood(p, b):
    risk = value(p, b["x"])[jnp.argsort(-b["y"])]
    return (jnp.log(jnp.cumsum(jnp.exp(risk))) - risk).mean()


@listed(COUPLED)
def softmax_over_the_batch(p, b):
    scores = value(p, b["x"])
    return (jax.nn.softmax(scores) * b["y"]).sum() + (scores / scores.max()).std()


@listed(COUPLED)
def correlation(p, b):
    return 1 - jnp.corrcoef(value(p, b["x"]), b["y"])[0, 1]


EVERY = REDUCTIONS | COUPLED_BY_DATA | COUPLED
