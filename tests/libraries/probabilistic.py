"""Likelihoods and variational bounds in distrax and NumPyro. Most draw random numbers."""

import jax
import jax.numpy as jnp

from tests.libraries.cases import (
    CLASSES,
    FEATURES,
    Cases,
    mlp,
    mlp_weights,
    series,
    table,
    weights,
)

cases = Cases()


def autoencoder_weights():
    return {"encoder": mlp_weights(4), "decoder": mlp_weights(FEATURES, inputs=2)}


@cases.on(table)
def distrax_importance_weighted_autoencoder():
    """The rows are the second axis of the draw."""
    import distrax

    def loss(params, batch, key):
        mean, scale = jnp.split(mlp(params["encoder"], batch["x"]), 2, axis=1)
        posterior = distrax.MultivariateNormalDiag(mean, jax.nn.softplus(scale))
        z, log_q = posterior.sample_and_log_prob(seed=key, sample_shape=5)
        likelihood = distrax.Independent(distrax.Normal(mlp(params["decoder"], z), 1.0), 1)
        log_p = likelihood.log_prob(batch["x"]) + distrax.Normal(0.0, 1.0).log_prob(z).sum(-1)
        return -jax.nn.logsumexp(log_p - log_q, axis=0).mean()

    return autoencoder_weights(), loss


@cases.on(table)
def distrax_mixture_density():
    import distrax

    def loss(params, batch, key):
        logits, means, scales = jnp.split(mlp(params, batch["x"]), 3, axis=1)
        parts = distrax.Normal(means, jnp.exp(scales))
        mixture = distrax.MixtureSameFamily(distrax.Categorical(logits), parts)
        return -mixture.log_prob(batch["y"][:, 0]).mean()

    return mlp_weights(6), loss


@cases.on(table)
def distrax_spline_flow():
    import distrax

    def loss(params, batch, key):
        coupling = distrax.MaskedCoupling(
            jnp.array([True, False]),
            lambda x: mlp(params, x).reshape(*x.shape, 7),
            lambda knots: distrax.RationalQuadraticSpline(knots, -3.0, 3.0),
        )
        base = distrax.MultivariateNormalDiag(jnp.zeros(2), jnp.ones(2))
        return -distrax.Transformed(base, distrax.Inverse(coupling)).log_prob(batch["y"]).mean()

    return mlp_weights(14, inputs=2), loss


@cases.on(table)
def distrax_squashed_policy():
    """The actor's loss in soft actor-critic."""
    import distrax

    def loss(params, batch, key):
        mean, scale = jnp.split(mlp(params, batch["x"]), 2, axis=1)
        normal = distrax.MultivariateNormalDiag(mean, jax.nn.sigmoid(scale))
        policy = distrax.Transformed(normal, distrax.Block(distrax.Tanh(), 1))
        action, log_prob = policy.sample_and_log_prob(seed=key)
        return jnp.mean(0.2 * log_prob + ((action - batch["y"]) ** 2).sum(1))

    return mlp_weights(4), loss


@cases.on(table)
def distrax_reinforce_with_a_batch_baseline():
    import distrax

    def loss(params, batch, key):
        policy = distrax.Categorical(mlp(params, batch["x"]))
        action = policy.sample(seed=key)
        reward = batch["weight"] * (action == batch["label"])
        return -jnp.mean((reward - reward.mean()) * policy.log_prob(action) + policy.entropy() / 9)

    return mlp_weights(CLASSES), loss


@cases.on(table)
def distrax_gamma_draws():
    """A rejection sampler, with implicit gradients."""
    import distrax

    def loss(params, batch, key):
        posterior = distrax.Gamma(1 + jax.nn.softplus(mlp(params, batch["x"])), 2.0)
        error = (posterior.sample(seed=key) - batch["y"]) ** 2
        return jnp.mean(error + posterior.kl_divergence(distrax.Gamma(2.0, 1.0)))

    return mlp_weights(2), loss


@cases.on(series)
def distrax_hidden_markov_model():
    import distrax

    def loss(params, batch, key):
        start, moves = (distrax.Categorical(params[name]) for name in ("start", "moves"))
        model = distrax.HMM(start, moves, distrax.Normal(params["means"], 1.5))
        return -jax.vmap(lambda x: model.forward(x)[0])(batch["x"][..., 0]).mean()

    return weights(start=2, moves=(2, 2), means=2), loss


@cases.on(table)
def numpyro_autoencoder():
    import numpyro
    import numpyro.distributions as dist

    def model(params, x):
        with numpyro.plate("rows", len(x)):
            z = numpyro.sample("z", dist.Normal().expand([2]).to_event(1))
            numpyro.sample("x", dist.Normal(mlp(params["decoder"], z)).to_event(1), obs=x)

    def guide(params, x):
        mean, scale = jnp.split(mlp(params["encoder"], x), 2, axis=1)
        with numpyro.plate("rows", len(x)):
            numpyro.sample("z", dist.Normal(mean, jnp.exp(scale)).to_event(1))

    def loss(params, batch, key):
        return numpyro.infer.TraceMeanField_ELBO().loss(key, {}, model, guide, params, batch["x"])

    return autoencoder_weights(), loss


@cases.on(table)
def numpyro_subsampled_regression():
    """All rows share each draw, and the plate scales them up to the dataset's size."""
    import numpyro
    import numpyro.distributions as dist

    def model(x, y):
        w = numpyro.sample("w", dist.Normal().expand([FEATURES]).to_event(1))
        with numpyro.plate("rows", 100, subsample_size=len(x)):
            numpyro.sample("y", dist.StudentT(4.0, x @ w), obs=y)

    def guide(x, y):
        mean, scale = (numpyro.param(name, jnp.zeros(FEATURES)) for name in ("mean", "scale"))
        numpyro.sample("w", dist.Normal(mean, jnp.exp(scale)).to_event(1))

    def loss(params, batch, key):
        bound = numpyro.infer.Trace_ELBO(num_particles=2)
        return bound.loss(key, params, model, guide, batch["x"], batch["y"][:, 0])

    return weights(mean=FEATURES, scale=FEATURES), loss


@cases.on(table)
def numpyro_hierarchical_log_density():
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer.util import potential_energy

    def model(batch):
        spread = numpyro.sample("spread", dist.HalfNormal())
        with numpyro.plate("groups", CLASSES):
            offset = numpyro.sample("offset", dist.Normal(0, spread))
        logits = offset[batch["label"]] + batch["x"][:, 0]
        with numpyro.plate("rows", len(logits)), numpyro.handlers.mask(mask=batch["weight"] > 0.2):
            numpyro.sample("y", dist.Bernoulli(logits=logits), obs=batch["y"][:, 0] > 0)

    def loss(params, batch, key):
        return potential_energy(model, (batch,), {}, jax.tree.map(jnp.asarray, params))

    return weights(spread=(), offset=CLASSES), loss


@cases.on(table)
def numpyro_poisson_draws():
    """Simulated counts, from rates on both sides of the sampler's change of algorithm."""
    import numpyro.distributions as dist

    def loss(params, batch, key):
        counts = dist.Poisson(8 * batch["weight"]).sample(key)
        mean, concentration = jnp.exp(mlp(params, batch["x"])).T
        return -dist.NegativeBinomial2(mean, concentration).log_prob(counts).mean()

    return mlp_weights(2), loss
