import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from tests.oracle import assert_close, by_hand, mesh_of, normal, train, train_plainly

everywhere = pytest.mark.everywhere
SGD = optax.sgd(0.1)


def images(*counts):
    return [
        {"x": normal(i, n, 2, 3) + 1, "y": normal(9 + i, n, 2, 4)} for i, n in enumerate(counts)
    ]


class Net(nn.Module):
    norm: object

    @nn.compact
    def __call__(self, x, mask=None):
        x = self.norm(use_running_average=False, momentum=0.5)(nn.Dense(5)(x), mask=mask)
        return nn.Dense(4)(jnp.tanh(x))


def linen_loss(model, masked=True):
    def loss_fn(params, batch, ctx):
        variables = {"params": params, **ctx.model_state}
        mask = ctx.mask if masked else None
        y, state = model.apply(variables, batch["x"], mask, mutable=["batch_stats"])
        return dpjax.Output((y - batch["y"]) ** 2, model_state=state)

    return loss_fn


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("options", [{}, {"use_fast_variance": False, "axis": (1, 2)}])
def test_linen_with_padded_rows_and_empty_devices(options):
    batches = images(13, 3, 8, 2)
    plain = Net(functools.partial(nn.BatchNorm, **options))
    model = Net(functools.partial(dpjax.linen.BatchNorm, **options))
    stats = plain.init(jax.random.key(0), batches[0]["x"])
    assert_close(model.init(jax.random.key(0), batches[0]["x"]), stats, 0)
    params = stats.pop("params")
    state, _ = train(linen_loss(model), SGD, params, batches, stats)

    def objective(params, stats, batch):
        y, stats = plain.apply({"params": params, **stats}, batch["x"], mutable=["batch_stats"])
        return ((y - batch["y"]) ** 2).mean(), stats

    for batch in batches:
        grads, stats = jax.jit(jax.grad(objective, has_aux=True))(params, stats, batch)
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
    assert_close((state.params, state.model_state), (params, stats))


@everywhere
@pytest.mark.parametrize("accumulate", [1, 2])
def test_batch_statistics_count_rows_not_devices(accumulate):
    layer = dpjax.linen.BatchNorm(False, momentum=0.0, axis_name="data")

    def loss_fn(params, x, ctx):
        variables = {"params": params, **ctx.model_state}
        y, state = layer.apply(variables, x, mask=ctx.mask, mutable=["batch_stats"])
        return dpjax.Output(y, model_state=state)

    x, mask = np.full((4, 3 * accumulate, 1), 99, np.float32), np.zeros((4, 3 * accumulate))
    x[0, 0], x[3, :3], mask[0, 0], mask[3, :3] = 0, 4, 1, 1
    variables = layer.init(jax.random.key(0), x[0])
    fn = dpjax.value_and_grad(loss_fn, mesh=mesh_of(4), accumulate=accumulate)
    batch = by_hand(x.reshape(-1, 1), mask.ravel(), mesh_of(4))
    out, _ = fn(variables.pop("params"), batch, model_state=variables)
    for leaf in jax.tree.leaves(out.model_state):
        assert {shard.data.item() for shard in leaf.addressable_shards} == {3}


@pytest.mark.slow
def test_batch_norm_needs_no_mask():
    model = Net(dpjax.linen.BatchNorm)
    stats = model.init(jax.random.key(0), images(2)[0]["x"])
    args = SGD, stats.pop("params"), images(13), stats
    masked, bare = (train(linen_loss(model, own), *args)[0] for own in (True, False))
    assert_close((bare.params, bare.model_state), (masked.params, masked.model_state))


@pytest.mark.parametrize("slip", ["second layer", "scalar metric"])
def test_one_masked_layer_does_not_excuse_the_rest(slip):
    def loss_fn(w, x, ctx):
        def norm(x, mask):
            return x - jax.lax.psum(x.sum(0) if mask is None else mask @ x, ctx.axis)

        y = norm(norm(w * x, ctx.mask) ** 2, None if slip == "second layer" else ctx.mask)
        return dpjax.Output(y, metrics={"m": y.mean()} if slip == "scalar metric" else {})

    with pytest.raises(ValueError, match="without ctx.mask"):
        options = {"global_batch": False} if slip == "scalar metric" else {}
        dpjax.value_and_grad(loss_fn, mesh=mesh_of(4), **options)(1.0, normal(0, 5, 2))


def test_state_that_counts_padding_warns():
    def loss_fn(w, x):
        return dpjax.Output(w * x, model_state={"mean": x.mean()})

    with pytest.warns(UserWarning, match=r"model_state\['mean'\].*counts rows twice"):
        train(loss_fn, SGD, 1.0, [np.ones(5)], {"mean": 0.0}, mesh=mesh_of(4), global_batch=False)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_outside_a_step_batch_norm_is_flaxs(frozen, dtype):
    x, tolerance = normal(0, 6, 2, 3), 1e-5 if dtype is None else 2e-2
    mask = (np.arange(6) < 4)[:, None, None]
    plain = nn.BatchNorm(frozen, dtype=dtype)
    variables = plain.init(jax.random.key(0), x)
    ours = dpjax.linen.BatchNorm(frozen, dtype=dtype, axis_name="data")
    results = [m.apply(variables, x, mask=mask, mutable=["batch_stats"]) for m in (ours, plain)]
    assert_close(*results, tolerance)
    assert results[0][0].dtype == results[1][0].dtype


@pytest.mark.slow
@everywhere
def test_equinox():
    params, static = eqx.partition(eqx.nn.MLP(3, 4, 8, 2, key=jax.random.key(0)), eqx.is_array)

    def losses(params, batch):
        return (jax.vmap(eqx.combine(params, static))(batch["x"][:, 0]) - batch["y"][:, 0]) ** 2

    state, _ = train(losses, SGD, params, images(13, 5))
    expected, _ = train_plainly(lambda p, b: losses(p, b).mean(), SGD, params, images(13, 5))
    assert_close(state.params, expected)


@everywhere
def test_other_model_state_is_averaged_over_real_rows():
    def loss_fn(w, x, ctx):
        state = ctx.model_state
        state["mean"] = 0.5 * state["mean"] + 0.5 * x.mean(where=ctx.mask)
        state["steps"] += 1
        state["frozen"] = jax.lax.stop_gradient(state["frozen"])
        state["rows"] += jax.lax.psum(ctx.mask.sum(), ctx.axis)
        return dpjax.Output(w * x, model_state=state)

    start = {"mean": 0.0, "steps": 0, "rows": 2**24, "frozen": np.float32([0.1, np.inf, -3e38])}
    state, _ = train(loss_fn, SGD, 1.0, [np.arange(11.0), np.float32([3])], start)
    assert_close(state.model_state, start | {"mean": 2.75, "steps": 2, "rows": 2**24 + 12}, 1e-6)


@everywhere
def test_integer_state_that_differs_by_device_warns_and_does_not_drift():
    def loss_fn(w, x, ctx):
        return dpjax.Output(w * x, model_state={"first": x[0].astype(int)})

    with pytest.warns(UserWarning, match=r"model_state\['first'\].*first device"):
        state, _ = train(
            loss_fn, SGD, 1.0, [np.arange(5.0, 21.0)], {"first": 0}, global_batch=False
        )
    assert {int(s.data) for s in state.model_state["first"].addressable_shards} == {5}
