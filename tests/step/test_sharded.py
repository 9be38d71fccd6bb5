"""The sharded optimizer."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from tests.oracle import (
    Compilations,
    assert_close,
    mesh_of,
    mine,
    normal,
    train,
    train_plainly,
)

everywhere = pytest.mark.everywhere
# On four devices: cut along the first axis, the last, none, and too small to cut.
SHAPES = {"a": (8, 5), "b": (5, 12), "c": (12, 7), "d": (7, 3), "bias": (7,), "gain": ()}
PARAMS = {name: normal(i, *shape) / 2 for i, (name, shape) in enumerate(SHAPES.items())}
BATCHES = [normal(seed, 9, 8) for seed in (10, 11, 12)]


def losses(p, x):
    return (jnp.tanh(x @ p["a"] @ p["b"] @ p["c"] + p["bias"]) @ p["d"] * p["gain"] - 1) ** 2


def objective(p, x):
    return losses(p, x).mean()


def decayed(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


CLIPPED = optax.chain(
    optax.clip_by_global_norm(0.1),
    optax.add_decayed_weights(0.1, mask=decayed),
    optax.sgd(optax.linear_schedule(0.5, 0.1, 3), momentum=0.9),
)
OPTIMIZERS = {
    "adamw": optax.adamw(0.01, mask=decayed),
    "lamb": optax.lamb(0.01),
    "adafactor": optax.adafactor(0.01, min_dim_size_to_factor=4),
    "multi-steps": optax.MultiSteps(CLIPPED, 2),
    "if finite": optax.apply_if_finite(CLIPPED, 3),
    "frozen": optax.multi_transform(
        {True: optax.sgd(0.1, 0.9), False: optax.set_to_zero()}, decayed
    ),
    "centred": optax.chain(optax.centralize(), optax.add_noise(0.01, 0.5, key=0), optax.sgd(0.1)),
    "largest": optax.chain(
        optax.stateless_with_tree_map(
            lambda g, _: g / (g - 9).max() + (g + 9).min() / (g + 9).sum()
        ),
        optax.sgd(0.1),
    ),
}


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("devices", [3, 4])
def test_clipping_and_decay_masks_see_whole_arrays(devices):
    options = {"mesh": mesh_of(devices), "shard_optimizer": True, "bucket_bytes": 500}
    state, _ = train(losses, CLIPPED, PARAMS, BATCHES, **options)
    assert_close(state.params, train_plainly(objective, CLIPPED, PARAMS, BATCHES)[0])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_gives_the_unsharded_result(name):
    optimizer = OPTIMIZERS[name]
    state, _ = train(losses, optimizer, PARAMS, BATCHES, mesh=mesh_of(4), shard_optimizer=True)
    assert_close(state.params, train_plainly(objective, optimizer, PARAMS, BATCHES)[0])
    floats = [x for x in jax.tree.leaves(state.opt_state) if x.dtype == np.float32]
    assert all(np.isfinite(x).all() for x in floats)


@pytest.mark.slow
def test_a_line_search_works():
    optimizer = optax.chain(optax.sgd(9.0), optax.scale_by_backtracking_linesearch(9))
    state, _ = train(losses, optimizer, PARAMS, BATCHES[:1], mesh=mesh_of(4), shard_optimizer=True)
    value, grad = jax.value_and_grad(objective)(PARAMS, BATCHES[0])
    extra = {"value": value, "grad": grad, "value_fn": lambda p: objective(p, BATCHES[0])}
    updates, _ = optimizer.update(grad, optimizer.init(PARAMS), PARAMS, **extra)
    assert_close(state.params, optax.apply_updates(PARAMS, updates))


@pytest.mark.interpreters
def test_an_optimizer_may_evaluate_the_loss_and_print(capfd):
    def update(grads, state, params, *, value_fn, **_):  # The gradient a little way uphill.
        jax.debug.print("norm {n:.3f}", n=optax.tree.norm(grads))
        return -0.1 * jax.grad(value_fn)(params + 0.1 * grads), state

    def loss_fn(w, x):
        return jnp.stack([jnp.sin(w * row).sum() for row in x])

    optimizer = optax.GradientTransformationExtraArgs(lambda _: (), update)
    w, x = normal(0, 8), normal(1, 8, 8)
    state, _ = train(loss_fn, optimizer, w, [x], mesh=mesh_of(4), shard_optimizer=True)
    gradient = jax.grad(lambda w: loss_fn(w, x).mean())
    assert_close(state.params, w - 0.1 * gradient(w + 0.1 * gradient(w)))
    jax.effects_barrier()
    assert f"norm {jnp.linalg.norm(gradient(w)):.3f}" in capfd.readouterr().out


@everywhere
def test_weights_in_the_state_can_be_evaluated():
    keep = optax.GradientTransformation(lambda params: params, lambda g, state, _: (g, state))
    init, _ = dpjax.make_train_step(losses, keep, mesh=mesh_of(8), shard_optimizer=True)
    result = dpjax.evaluate(losses, init(PARAMS).opt_state, [mine(BATCHES[0])])
    assert_close(result["loss"], objective(PARAMS, BATCHES[0]))


@everywhere
@pytest.mark.parametrize("devices", [3, 8])
def test_each_device_holds_its_share_of_the_state(devices):
    params = {"a": normal(0, 64, 50), "b": normal(1, 37, 41), "c": normal(2, 7)}
    mesh = mesh_of(devices)
    init, _ = dpjax.make_train_step(None, optax.adam(1), mesh=mesh, shard_optimizer=True)
    held = sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(init(params).opt_state))
    whole = sum(x.nbytes for x in jax.tree.leaves(optax.adam(1).init(params)))
    assert held <= 1.05 * whole / mesh.size


def test_a_global_norm_costs_one_collective_and_nothing_compiles_twice():
    init, step = dpjax.make_train_step(losses, CLIPPED, mesh=mesh_of(4), shard_optimizer=True)
    state = init(PARAMS | {"a0": np.ones(2), "b0": jnp.ones(8, jnp.bfloat16)})
    compiled = str(step.explain(state, BATCHES[0])).split("compiled collective")[1]
    assert [compiled.count(kind) for kind in ("all-reduce", "all-to-all")] == [2, 1]
    assert compiled.count("all-gather") == 2  # One for each dtype.
    state, _ = step(state, BATCHES[0])
    with Compilations() as compilations:
        step(state, BATCHES[1])
    assert compilations.count == 0


@everywhere
def test_a_nan_in_one_piece_makes_all_devices_skip():
    def loss_fn(w, x):  # Only the gradient's last entry is not finite.
        return x * (w.sum() + jnp.sqrt(w[-1]))

    options = {"mesh": mesh_of(4), "shard_optimizer": True, "skip_nonfinite": True}
    init, step = dpjax.make_train_step(loss_fn, optax.sgd(1.0), **options)
    state, metrics = step(init(np.zeros(8)), mine(np.ones(4)))
    assert metrics["skipped"]
    assert_close(state.params, np.zeros(8), 0)


@pytest.mark.slow
def test_it_works_inside_a_scan_of_the_user():
    init, step = dpjax.make_train_step(losses, CLIPPED, mesh=mesh_of(4), shard_optimizer=True)
    state, _ = jax.jit(lambda s, xs: jax.lax.scan(step, s, xs))(init(PARAMS), np.stack(BATCHES))
    state, _ = step(state, BATCHES[0])
    expected, _ = train_plainly(objective, CLIPPED, PARAMS, [*BATCHES, BATCHES[0]])
    assert_close(state.params, expected)


@everywhere
@pytest.mark.slow
def test_checkpoints_move_between_sizes_and_to_and_from_unsharded(tmp_path):
    checkpoints = dpjax.Checkpoints(dpjax.host.broadcast_object(tmp_path))
    batches = [*BATCHES, BATCHES[0]]
    for batch, devices, sharded in zip(batches, (4, 3, 2, 8), (1, 1, 0, 1), strict=True):
        options = {"mesh": mesh_of(devices), "shard_optimizer": sharded}
        init, step = dpjax.make_train_step(losses, CLIPPED, **options)
        state, _ = step(checkpoints.restore(init(PARAMS)), mine(batch))
        checkpoints.save(dataclasses.replace(state, key=np.asarray(state.key)))
    assert_close(state.params, train_plainly(objective, CLIPPED, PARAMS, batches)[0])


@pytest.mark.slow
@everywhere
def test_the_users_check_takes_it():
    dpjax.testing.assert_matches_single_device(
        losses, CLIPPED, PARAMS, mine(BATCHES[0]), shard_optimizer=True, compression="bf16"
    )


@pytest.mark.parametrize("made_sharded", [False, True])
def test_the_state_of_another_step_is_refused(made_sharded):
    (init, _), (_, step) = (
        dpjax.make_train_step(losses, CLIPPED, mesh=mesh_of(4), shard_optimizer=sharded)
        for sharded in (made_sharded, not made_sharded)
    )
    with pytest.raises(ValueError, match="init that came with this step"):
        step(init(PARAMS), BATCHES[0])
