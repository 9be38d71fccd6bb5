"""Flax NNX models."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from tests.flax_nnx import need_nnx
from tests.oracle import assert_close, by_hand, mesh_of, mine, normal, train, train_plainly
from tests.step.test_models import images

nnx = need_nnx()
everywhere = pytest.mark.everywhere
SGD = optax.sgd(0.1)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
def test_outside_a_step_batch_norm_is_flaxs(frozen, dtype):
    x, mask = normal(0, 6, 2, 3), (np.arange(6) < 4)[:, None, None]
    layers = [c(3, dtype=dtype, rngs=nnx.Rngs(0)) for c in (dpjax.nnx.BatchNorm, nnx.BatchNorm)]
    results = [(m(x, frozen, mask=mask), m.mean[...], m.var[...]) for m in layers]
    assert_close(*results, 1e-5 if dtype is None else 2e-2)
    assert results[0][0].dtype == results[1][0].dtype


class Block(nnx.Module):
    def __init__(self, norm):
        self.linear = nnx.Linear(3, 4, rngs=nnx.Rngs(0))
        self.norm = norm(4, momentum=0.5, rngs=nnx.Rngs(0))

    def __call__(self, batch, mask=None):
        return (jnp.tanh(self.norm(self.linear(batch["x"]), mask=mask)) - batch["y"]) ** 2


@everywhere
def test_trains_and_writes_back():
    batches = images(13, 3, 8)
    model, plain = Block(dpjax.nnx.BatchNorm), Block(nnx.BatchNorm)
    loss_fn, params, stats = dpjax.nnx.split(model, lambda m, batch, ctx: m(batch, ctx.mask))
    init, step = dpjax.make_train_step(loss_fn, SGD)
    state = init(params, model_state=stats)
    optimizer = nnx.Optimizer(plain, SGD, wrt=nnx.Param)
    for batch in batches:
        state, _ = step(state, mine(batch))
        optimizer.update(plain, nnx.grad(lambda m, b: m(b).mean())(plain, batch))
    dpjax.nnx.update(model, state)
    step(state, mine(batches[0]))  # Donates the state; the model keeps its own arrays.
    assert_close(nnx.state(model), nnx.state(plain))
    with pytest.raises(ValueError, match="model_state=model_state"):
        step(init(params), mine(batches[0]))


@everywhere
def test_dropout_differs_by_device_and_step():
    class Noisy(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.zeros((4, 64)))
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(dpjax.init().rank))

    loss_fn, params, rest = dpjax.nnx.split(Noisy(), lambda m, row: m.dropout(m.w[row]))
    init, step = dpjax.make_train_step(loss_fn, SGD, mesh=mesh_of(4), donate=False)
    states = [init(params, model_state=rest)]
    for _ in range(2):
        states.append(step(states[-1], by_hand(np.arange(4), [1] * 4, mesh_of(4)))[0])
    moved = np.diff([np.asarray(jax.tree.leaves(s.params)[0]) for s in states], axis=0) != 0
    assert len({row.tobytes() for row in moved.reshape(8, 64)}) == 8


def test_evaluate_and_predict():
    model, x = nnx.Linear(3, 2, rngs=nnx.Rngs(0)), normal(0, 11, 3)
    fn, params, _ = dpjax.nnx.split(model, lambda model, x: {"y": model(x)})
    assert_close(dpjax.evaluate(fn, params, dpjax.batches(x, 4)), {"y": model(x).mean()})
    assert_close(dpjax.predict(fn, params, dpjax.batches(x, 4)), {"y": model(x)})


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_several_sparse_tables():
    batches = [{"ids": np.random.default_rng(0).integers(20, size=(11, 3))}]
    rngs = nnx.Rngs(0)
    model = nnx.Dict(a=nnx.Embed(5000, 4, rngs=rngs), b=nnx.Embed(20, 4, rngs=rngs))
    graph, _ = nnx.split(model)

    def fn(model, batch):
        return (model["a"](batch["ids"]) * model["b"](batch["ids"]) - 1) ** 2

    loss_fn, params, _ = dpjax.nnx.split(model, fn)
    state, _ = train(loss_fn, SGD, params, batches, sparse=["a/embedding", "b/embedding"])
    expected, _ = train_plainly(
        lambda p, b: fn(nnx.merge(graph, p), b).mean(), SGD, params, batches
    )
    assert_close(state.params, expected)


def test_a_checkpoint_goes_back_into_a_model(tmp_path):
    saved, fresh = (nnx.Linear(3, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    loss_fn, params, _ = dpjax.nnx.split(saved, lambda model, x: model(x))
    init, _ = dpjax.make_train_step(loss_fn, SGD)
    dpjax.Checkpoints(tmp_path).save(init(params))
    like = init(dpjax.nnx.split(fresh, lambda model, x: model(x))[1])
    dpjax.nnx.update(fresh, dpjax.Checkpoints(tmp_path).restore(like))
    assert_close(nnx.state(fresh), nnx.state(saved), 0)
