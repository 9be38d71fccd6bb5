"""Optimizers that work on whole matrices: one device's result, with each matrix on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jax import lax

import dpjax
from dpjax._jaxpr.work import multiplications
from tests.oracle import assert_close, mesh_of, normal, train, train_plainly

pytestmark = pytest.mark.usefixtures("as_on_gpus")
LAYOUTS = {
    "replicated": {},
    "sharded": {"shard_params": True},
    "optimizer": {"shard_optimizer": True},
    "hybrid": {"shard_params": 2},
}


def muon(**options):
    def axes(params):
        def one(x):
            return optax.contrib.MuonDimensionNumbers(-2, -1) if x.ndim > 1 else None

        return jax.tree.map(one, params)

    inner = optax.contrib.muon(0.1, muon_weight_dimension_numbers=axes, **options)
    return optax.chain(optax.clip_by_global_norm(0.5), inner)


def on_matrices(fn):
    def update(grads, _):
        return jax.tree.map(lambda g: fn(g) if g.ndim > 1 else g, grads)

    return optax.chain(optax.stateless(update), optax.sgd(0.1, 0.9))


def unrolled_iterations(g):
    g /= jnp.linalg.norm(g, axis=(-2, -1), keepdims=True)
    for _ in range(2):
        g = 1.5 * g - 0.5 * g @ g.mT @ g
    return g


def whitened(g):
    values, vectors = jnp.linalg.eigh(g @ g.mT + jnp.eye(g.shape[-2]))
    return (vectors * values[..., None, :] ** -0.5) @ vectors.mT @ g


def from_the_identity(g):
    first = jnp.broadcast_to(jnp.eye(g.shape[-2]), (*g.shape[:-1], g.shape[-2]))
    return lax.scan(lambda x, c: (x - c * x @ g @ g.mT, None), first, jnp.array([0.1, 0.2]))[0] @ g


def mixing_layers(g):
    square = g @ g.mT
    return (square + jnp.roll(square, 1, 0) - square.mean(0)) @ g


def mapped(g):
    return lax.map(whitened, g) if g.ndim > 2 else whitened(g)


def until_small(g):
    return lax.while_loop(lambda x: (x**2).sum() > 1e-3, lambda x: (x + g @ g.mT @ x / 99) / 2, g)


OPTIMIZERS = {
    "Muon": muon(),
    "Muon with a cond": muon(preconditioning="aol"),
    "Muon with an SVD": muon(preconditioning="spectral", adaptive=True),
    "twice, around a global norm": optax.chain(muon(), muon()),
    "inside a cond": optax.apply_if_finite(muon(), 1),
    "mapped": on_matrices(mapped),
    **{
        fn.__name__: on_matrices(fn)
        for fn in (unrolled_iterations, whitened, from_the_identity, mixing_layers, until_small)
    },
}


def losses(params, x):
    def layer(x, own):
        return x + jnp.tanh(x @ own["up"] + own["bias"]) @ own["down"], None

    if isinstance(params, dict):
        return lax.scan(layer, x, params)[0] ** 2
    for own in params:
        x = layer(x, own)[0]
    return x**2


def weights(depth, scanned):
    shapes = {"up": (8, 12), "down": (12, 8), "bias": (12,)}
    stack = {name: normal(i, depth, *shape) / 4 for i, (name, shape) in enumerate(shapes.items())}
    return stack if scanned else [{k: x[i] for k, x in stack.items()} for i in range(depth)]


def check(optimizer, params, devices=4, **options):
    batches = [normal(7, 29, 8), normal(8, 29, 8)]
    expected = train_plainly(lambda p, x: losses(p, x).mean(), optimizer, params, batches)
    mesh = mesh_of(devices)
    state, found = train(losses, optimizer, params, batches, mesh=mesh, **options)
    whole = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh, jax.P()))(state.params)
    assert_close((whole, found), expected)


@pytest.mark.parametrize("scanned", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_muon_gives_the_one_device_result(layout, scanned):
    check(muon(), weights(3, scanned), **LAYOUTS[layout])


@pytest.mark.slow
@pytest.mark.everywhere
def test_muon_with_skipped_steps_and_norms():
    check(muon(), weights(3, True), shard_optimizer=True, skip_nonfinite=True, norms=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "scanned"),
    [("sharded", True), pytest.param("replicated", False, marks=pytest.mark.thorough)],
)
@pytest.mark.parametrize("name", list(OPTIMIZERS)[1:])
def test_any_matrix_work_gives_the_one_device_result(name, layout, scanned):
    check(OPTIMIZERS[name], weights(3, scanned), **LAYOUTS[layout])


@pytest.mark.slow
@settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 13), st.integers(2, 8), st.sampled_from(list(LAYOUTS)[:3]))
def test_any_number_of_layers_and_devices(depth, devices, layout):
    check(on_matrices(unrolled_iterations), weights(depth, True), devices, **LAYOUTS[layout])


@pytest.mark.parametrize(("depth", "scanned"), [(6, False), (6, True), (8, True)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_device_works_on_its_share_of_the_matrices(layout, depth, scanned):
    params = jax.tree.map(np.float32, weights(depth, scanned))
    matrices = [params["up"]] if scanned else [own["up"] for own in params]

    def work(optimizer):
        options = {"mesh": mesh_of(4), **LAYOUTS[layout]}
        init, step = dpjax.make_train_step(
            lambda p, x: x * sum(w.sum() for w in p), optimizer, **options
        )
        jaxpr = jax.make_jaxpr(step)(jax.eval_shape(init, matrices), np.ones(4))
        return sum(map(multiplications, jaxpr.eqns))

    owners = 2 if layout == "hybrid" else 4
    assert work(muon()) == -(-depth // owners) * 5 * (2 * 8 * 8 * 12 + 8 * 8 * 8)
    if scanned:
        assert work(on_matrices(mapped)) == -(-depth // owners) * (2 * 8 * 8 * 12 + 8 * 8 * 8)
