"""Ready-made objectives: Optax's losses, rlax's returns, Rax's rankings and jraph's graphs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.libraries.cases import (
    CLASSES,
    FEATURES,
    LENGTH,
    VOCABULARY,
    Cases,
    drifting,
    integers,
    mlp,
    mlp_weights,
    prefixes,
    sentences,
    table,
    weights,
)

cases = Cases()
NODES, EDGES = 5, 7


def trajectories(rng, rows):
    return {
        "observation": drifting(rng, rows, LENGTH + 1, FEATURES),
        "action": integers(rng, CLASSES, rows, LENGTH),
        "reward": drifting(rng, rows, LENGTH),
        "discount": np.float32(0.9) * prefixes(rows, LENGTH),
        "behaviour": drifting(rng, rows, LENGTH, CLASSES),
    }


def transitions(rng, rows):
    batch = table(rng, rows)
    return {
        "before": batch["x"],
        "after": batch["view"],
        "action": batch["label"],
        "reward": batch["y"][:, 0],
        "discount": np.float32(0.9) * (rng.random(rows) < 0.8),
        "priority": batch["weight"],
    }


def rankings(rng, rows):
    return {
        "items": drifting(rng, rows, LENGTH, FEATURES),
        "relevance": integers(rng, 4, rows, LENGTH).astype(np.float32),
        "mask": prefixes(rows, LENGTH, shortest=0),
    }


def graphs(rng, rows):
    """A graph in each row. Every node receives an edge."""
    receivers = np.tile(np.arange(EDGES, dtype=np.int32) % NODES, (rows, 1))
    return {
        "nodes": drifting(rng, rows, NODES, 2),
        "senders": integers(rng, NODES, rows, EDGES),
        "receivers": rng.permuted(receivers, axis=1),
        "y": drifting(rng, rows, 2),
    }


@cases.on(table)
def optax_focal_loss_over_positives():
    def loss(params, batch, key):
        labels = (batch["y"] > 0.5).astype(jnp.float32)
        losses = optax.sigmoid_focal_loss(mlp(params, batch["x"]), labels, alpha=0.25)
        return losses.sum() / jnp.maximum(labels.sum(), 1)

    return mlp_weights(2), loss


@cases.on(sentences)
def optax_ctc():
    def loss(params, batch, key):
        logits = params["embedding"][batch["tokens"]] @ params["head"]
        labels = batch["targets"][:, 2::2]  # Few enough for the frames to hold.
        return optax.ctc_loss(logits, 1.0 - batch["mask"], labels, 1.0 * (labels == 0)).mean()

    return weights(embedding=(VOCABULARY, 5), head=(5, VOCABULARY)), loss


@cases.on(table)
def optax_ntxent():
    """Two views, concatenated along the rows."""

    def loss(params, batch, key):
        embeddings = mlp(params, jnp.concatenate([batch["x"], batch["view"]]))
        return optax.losses.ntxent(embeddings, jnp.tile(jnp.arange(len(batch["x"])), 2), 0.5)

    return mlp_weights(4), loss


@cases.on(table)
def optax_hardest_negative_triplets():
    def loss(params, batch, key):
        a, b = mlp(params, batch["x"]), mlp(params, batch["view"])
        distances = ((a[:, None] - b) ** 2).sum(-1)
        hardest = jnp.where(batch["label"][:, None] == batch["label"], jnp.inf, distances).argmin(1)
        return optax.losses.triplet_margin_loss(a, b, b[hardest]).mean()

    return mlp_weights(4), loss


@cases.on(table)
def optax_sparsemax():
    def loss(params, batch, key):
        scores = mlp(params, batch["x"])
        losses = optax.losses.multiclass_sparsemax_loss(scores, batch["label"])
        return jnp.average(losses, weights=batch["weight"])

    return mlp_weights(CLASSES), loss


@cases.on(table)
def optax_inner_step():
    """Meta-learning: a step on the first half of the rows, judged on the second."""

    def error(params, x, y):
        return optax.l2_loss(mlp(params, x), y).mean()

    def loss(params, batch, key):
        x, y, half = batch["x"], batch["y"], len(batch["x"]) // 2
        inner = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.3))
        updates, _ = inner.update(jax.grad(error)(params, x[:half], y[:half]), inner.init(params))
        return error(optax.apply_updates(params, updates), x[half:], y[half:])

    return mlp_weights(2), loss


@cases.on(transitions)
def rlax_prioritized_double_q():
    import rlax

    target = jax.tree.map(np.flip, mlp_weights(CLASSES))

    def loss(params, batch, key):
        step = batch["action"], batch["reward"], batch["discount"]
        after = mlp(target, batch["after"]), mlp(params, batch["after"])
        errors = jax.vmap(rlax.double_q_learning)(mlp(params, batch["before"]), *step, *after)
        importance = batch["priority"] ** -0.5
        losses = rlax.l2_loss(rlax.clip_gradient(errors, -0.05, 0.05))
        return jnp.mean(importance / importance.max() * losses)

    return mlp_weights(CLASSES), loss


@cases.on(transitions)
def rlax_categorical_q():
    import rlax

    atoms = np.linspace(-2, 2, 5, dtype=np.float32)

    def loss(params, batch, key):
        def one(row):
            before, after = (mlp(params, row[k]).reshape(CLASSES, -1) for k in ("before", "after"))
            step = row["action"], row["reward"], row["discount"]
            return rlax.categorical_q_learning(atoms, before, *step, atoms, after)

        return jax.vmap(one)(batch).mean()

    return mlp_weights(CLASSES * len(atoms)), loss


@cases.on(trajectories)
def rlax_vtrace():
    import rlax

    def loss(params, batch, key):
        def one(row):
            out = mlp(params, row["observation"])
            logits, values, ones = out[:-1, 1:], out[:, 0], jnp.ones(LENGTH)
            ratios = rlax.categorical_importance_sampling_ratios(
                logits, row["behaviour"], row["action"]
            )
            trace = rlax.vtrace_td_error_and_advantage(
                values[:-1], values[1:], row["reward"], row["discount"], ratios
            )
            actor = rlax.policy_gradient_loss(logits, row["action"], trace.pg_advantage, ones)
            return actor + 0.5 * jnp.mean(trace.errors**2) + 0.1 * rlax.entropy_loss(logits, ones)

        return jax.vmap(one)(batch).mean()

    return mlp_weights(1 + CLASSES), loss


@cases.on(trajectories)
def rlax_ppo_with_normalized_advantages():
    import rlax

    def loss(params, batch, key):
        out = mlp(params, batch["observation"])
        estimate = jax.vmap(rlax.truncated_generalized_advantage_estimation, (0, 0, None, 0))
        advantages = estimate(batch["reward"], batch["discount"], 0.95, out[..., 0]).ravel()
        critic = jnp.mean(advantages**2)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        ratios = rlax.categorical_importance_sampling_ratios(
            out[:, :-1, 1:], batch["behaviour"], batch["action"]
        )
        return rlax.clipped_surrogate_pg_loss(ratios.ravel(), advantages, 0.2) + 0.1 * critic

    return mlp_weights(1 + CLASSES), loss


def ranking_case(objective):
    def loss(params, batch, key):
        scores = mlp(params, batch["items"])[..., 0]
        return objective(scores, batch["relevance"], batch["mask"], key)

    return mlp_weights(1), loss


@cases.on(rankings)
def rax_softmax():
    import rax

    return ranking_case(lambda s, labels, mask, key: rax.softmax_loss(s, labels, where=mask))


@cases.on(rankings)
def rax_lambdarank():
    import rax

    def objective(scores, labels, mask, key):
        options = {"where": mask, "lambdaweight_fn": rax.dcg_lambdaweight}
        return rax.pairwise_logistic_loss(scores, labels, **options)

    return ranking_case(objective)


@cases.on(rankings)
def rax_gumbel_ndcg():
    import rax

    def objective(scores, labels, mask, key):
        noisy = scores + jax.random.gumbel(key, scores.shape)
        return -rax.ndcg_metric(noisy, labels, where=mask, rank_fn=rax.utils.approx_ranks)

    return ranking_case(objective)


@cases.on(rankings)
def rax_listmle():
    """Ties between labels are broken at random."""
    import rax

    return ranking_case(lambda s, y, mask, key: rax.listmle_loss(s, y, where=mask, key=key))


def graph_of(nodes, senders, receivers, count=1):
    import jraph

    sizes = {"n_node": jnp.full(count, NODES), "n_edge": jnp.full(count, EDGES)}
    return jraph.GraphsTuple(nodes, None, receivers, senders, None, **sizes)


def joined(batch):
    """All of the rows' graphs as one."""
    count = len(batch["nodes"])
    offsets = NODES * jnp.arange(count)[:, None]
    senders, receivers = ((batch[k] + offsets).ravel() for k in ("senders", "receivers"))
    return graph_of(batch["nodes"].reshape(-1, 2), senders, receivers, count)


@cases.on(graphs)
def jraph_convolution_for_each_row():
    import jraph

    def loss(params, batch, key):
        layer = jraph.GraphConvolution(lambda nodes: mlp(params, nodes), add_self_edges=True)

        def one(row):
            return layer(graph_of(row["nodes"], row["senders"], row["receivers"])).nodes.mean(0)

        return jnp.mean((jax.vmap(one)(batch) - batch["y"]) ** 2)

    return mlp_weights(2, inputs=2), loss


@cases.on(graphs)
def jraph_network_on_joined_graphs():
    import jraph

    def loss(params, batch, key):
        network = jraph.GraphNetwork(
            lambda _, sent, received, __: mlp(params, jnp.concatenate([sent, received], 1)),
            lambda nodes, _, incoming, __: jnp.tanh(nodes + incoming),
            lambda nodes, _, __: nodes,
            aggregate_nodes_for_globals_fn=jraph.segment_mean,
        )
        return jnp.mean((network(joined(batch)).globals - batch["y"]) ** 2)

    return mlp_weights(2, inputs=4), loss


@cases.on(graphs)
def jraph_attention_on_joined_graphs():
    """A softmax over each node's edges, which divides by a `segment_sum`."""
    import jraph

    def loss(params, batch, key):
        layer = jraph.GAT(
            lambda nodes: mlp(params, nodes),
            lambda sent, received, _: (sent * received).sum(1, keepdims=True),
            jnp.tanh,
        )
        pooled = layer(joined(batch)).nodes.reshape(-1, NODES, 2).mean(1)
        return jnp.mean((pooled - batch["y"]) ** 2)

    return mlp_weights(2, inputs=2), loss
