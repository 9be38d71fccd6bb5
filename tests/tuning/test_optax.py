"""Every transformation in optax and optax.contrib is exact, or refused by name."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import dpjax
from tests.oracle import assert_close, mesh_of, normal, train

ROWS, SGD = 64, optax.sgd(0.1, 0.9)
MASK = {"table": False, "w": True}
# By the names of the parameters that have no default.
ARGUMENTS = {
    **dict.fromkeys(["learning_rate", "eta", "step_size", "max_delta", "threshold"], 0.05),
    **dict.fromkeys(["clipping", "gamma", "decay", "max_norm", "slow_step_size"], 0.5),
    **dict.fromkeys(["l2_norm_clip", "noise_multiplier"], 1.0),
    **dict.fromkeys(["sync_period", "max_consecutive_errors"], 2),
    **dict.fromkeys(["max_backtracking_steps", "max_linesearch_steps"], 3),
    **dict.fromkeys(["inner", "optimizer", "base_optimizer", "fast_optimizer", "tx"], SGD),
    **dict.fromkeys(["mask", "freeze_mask"], MASK),
    "adv_optimizer": optax.sgd(0.01),
    "should_transform_fn": lambda step: step > 0,
    "step_size_fn": lambda step: 0.1 / (1 + step),
    "measure": lambda updates: jax.tree.map(jnp.abs, updates),
    "measure_name": "norm",
    "transforms": {False: SGD, True: optax.adam(0.1)},
    "param_labels": MASK,
}
BY_HAND = {
    "chain": lambda: optax.chain(SGD, contrib.reduce_on_plateau()),
    "named_chain": lambda: optax.named_chain(("sgd", SGD)),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.sgd)(lambda step: 0.1),
    "inject_stateful_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(0.1),
    "stateless": lambda: optax.stateless(lambda grads, _: optax.tree.scale(-0.1, grads)),
    "stateless_with_tree_map": lambda: optax.stateless_with_tree_map(lambda g, _: -0.1 * g),
    "MultiSteps": lambda: optax.MultiSteps(SGD, 2),
    "opaque sam": lambda: contrib.sam(SGD, optax.sgd(0.01), opaque_mode=True),
    "sam in a chain": lambda: optax.chain(optax.clip(1.0), contrib.sam(SGD, optax.sgd(0.01))),
    "scale_by_muon": lambda: contrib.scale_by_muon(
        weight_dimension_numbers=dict.fromkeys(MASK, contrib.MuonDimensionNumbers())
    ),
    "dog": contrib.dog,
    "dowg": contrib.dowg,
    "hutchinson_estimator_diag_hessian": contrib.hutchinson_estimator_diag_hessian,
}
FACTORIES = {
    name: fn
    for module in (optax, contrib)
    for name, fn in vars(module).items()
    if inspect.isfunction(fn) and not name.startswith("_")
    if "GradientTransformation" in str(inspect.signature(fn).return_annotation)
} | BY_HAND
REFUSED = ["dpsgd", "differentially_private_aggregate", "lookahead", "sophia"]
REFUSED += ["hutchinson_estimator_diag_hessian"]


def build(name):
    parameters = inspect.signature(FACTORIES[name]).parameters
    needed = {key: ARGUMENTS[key] for key, p in parameters.items() if p.default is p.empty}
    return FACTORIES[name](**needed, **{"key": jax.random.key(0)} if "key" in parameters else {})


def loss_fn(params, ids):
    return (jnp.tanh(params["table"][ids] @ params["w"]) ** 2).mean()


def start():
    return {"table": normal(0, ROWS, 4), "w": normal(1, 4, 6) / 2}


def plainly(optimizer, name, batches, lazy):
    """With `lazy`, rows that a batch does not read keep their values and their state."""

    @jax.jit
    def step(params, state, ids):
        value, grads = jax.value_and_grad(loss_fn)(params, ids)
        extra = {"value": value, "grad": grads, "value_fn": lambda p: loss_fn(p, ids)}
        extra = {"grad_fn": lambda p, _: jax.grad(loss_fn)(p, ids)} if "sam" in name else extra
        updates, new = optax.with_extra_args_support(optimizer).update(
            grads, state, params, **extra
        )
        read = jnp.zeros((ROWS, 1), bool).at[ids].set(True)

        def keep(new, old):
            return jnp.where(read, new, old) if lazy and jnp.shape(old) == (ROWS, 4) else new

        return jax.tree.map(keep, (optax.apply_updates(params, updates), new), (params, state))

    params = jax.tree.map(jnp.asarray, start())
    state = optimizer.init(params)
    for ids in batches:
        params, state = step(params, state, ids)
    return params


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("sparse", [[], ["table"]], ids=["dense", "sparse"])
@pytest.mark.parametrize("name", sorted(FACTORIES.keys() - REFUSED))
def test_every_transformation(name, sparse):
    batches = [np.random.default_rng(seed).integers(ROWS, size=6) for seed in range(3)]
    try:
        state, _ = train(loss_fn, build(name), start(), batches, mesh=mesh_of(2), sparse=sparse)
    except ValueError as error:
        assert sparse and "'table' cannot be updated row by row" in str(error)
        assert name not in ("sgd", "adam", "adamw", "adagrad", "rmsprop", "clip_by_global_norm")
        return
    assert not (sparse and "sam" in name)
    # Without a learning rate some take huge steps, which magnify the rounding.
    expected = plainly(build(name), name, batches, bool(sparse))
    assert_close(state.params, expected, 1e-4 * max(abs(x).max() for x in expected.values()))


@pytest.mark.parametrize("sparse", [[], ["table"]], ids=["dense", "sparse"])
@pytest.mark.parametrize("name", REFUSED)
def test_what_a_step_cannot_run_is_named(name, sparse):
    with pytest.raises(ValueError, match=name):
        train(loss_fn, build(name), start(), [np.arange(8)], sparse=sparse)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["add_noise", "opaque sam"])
def test_with_shards_skipping_norms_and_a_checkpoint(name, tmp_path):
    options = {"shard_params": True, "skip_nonfinite": True, "norms": True, "mesh": mesh_of(2)}
    init, step = dpjax.make_train_step(loss_fn, build(name), **options)
    batches = [np.arange(6), np.arange(3, 9)]
    dpjax.Checkpoints(tmp_path).save(step(init(start()), batches[0])[0])
    state, _ = step(dpjax.Checkpoints(tmp_path).restore(init(start())), batches[1])
    assert_close(state.params, plainly(build(name), name, batches, False))


@pytest.mark.parametrize("options", [{"shard_optimizer": True}, {}], ids=str)
def test_a_subclass_of_the_state_keeps_its_field(options):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Own(dpjax.TrainState):
        epoch: int = 0

    init, step = dpjax.make_train_step(loss_fn, SGD, **options)
    state, _ = step(Own(**vars(init(start())), epoch=np.int32(3)), np.arange(8))
    assert_close((state.params, state.epoch), (plainly(SGD, "sgd", [np.arange(8)], False), 3))


def test_another_axis_name_is_explained():
    with pytest.raises(NameError) as raised:
        train(lambda w, x: w * jax.lax.pmean(x, "batch"), SGD, 1.0, [np.ones(8)])
    assert "axis_name unset" in "".join(raised.value.__notes__)
