"""Programs written for the release from its manual, through public names only."""

import dataclasses
import functools
import json
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import dpjax
from tests import jobs
from tests.flax_nnx import need_nnx
from tests.oracle import assert_close, mesh_of, normal, on_each, train_plainly
from tests.released import record

RECORDED = json.loads(record.FILE.read_text())
# CHANGELOG.md has the upgrade step.
NEW_DEFAULTS = {
    "KEYWORD_ONLY keep=3": "KEYWORD_ONLY keep=<as before, or 3>",
    "KEYWORD_ONLY global_batch=None": "KEYWORD_ONLY global_batch=True",
}
SGD = optax.sgd(0.1)
PARAMS = {"w": normal(1, 3, 4), "b": normal(2, 4)}


def rows(count, seed=0):
    tokens = normal(seed + 20, count, 4) < np.linspace(2, -0.5, count)[:, None]
    return {"x": normal(seed, count, 3), "y": normal(seed + 10, count, 4), "tokens": tokens}


def forward(params, x):
    return jnp.tanh(x @ params["w"] + params["b"])


def errors(params, batch):
    return (forward(params, batch["x"]) - batch["y"]) ** 2


def mean_error(params, batch):
    return errors(params, batch).mean()


def token_mean(params, batch):
    return (errors(params, batch) * batch["tokens"]).sum() / batch["tokens"].sum()


def build(loss_fn, optimizer=SGD, **options):
    return dpjax.make_train_step(loss_fn, optimizer, **{"mesh": mesh_of(4)} | options)


def check(loss_fn, objective, count, params=PARAMS, tolerance=1e-5, **options):
    """Two steps on four devices against two steps of plain JAX on `objective`."""
    batches = [rows(count, seed) for seed in (0, 1)]
    expected, losses = train_plainly(objective, SGD, params, batches)
    init, step = build(loss_fn, **options)
    state = init(params)
    for batch, loss in zip(batches, losses, strict=True):
        state, metrics = step(state, batch)
        assert_close(metrics["loss"], loss, tolerance)
    assert_close(state.params, expected, tolerance)
    assert int(state.step) == 2


@functools.cache
def ordinary():
    return build(errors)


def after(batches):
    return train_plainly(mean_error, SGD, PARAMS, batches)[0]


# The interface


@pytest.mark.parametrize("module", record.MODULES)
def test_every_name_and_parameter_remains(module):
    if module == "dpjax.nnx":
        need_nnx()
    current = record.interface(module)
    assert not set(RECORDED[module]) - set(current)
    for name, old in RECORDED[module].items():
        if old is None:
            continue
        old, new = [NEW_DEFAULTS.get(p, p) for p in old], current[name]
        old = [f"{p}=None" if name == "Batch" and p.endswith(" mask") else p for p in old]
        if name == "make_train_step":  # None gives what the old default gave, for a step that fits.
            old = [re.sub(r"( accumulate| shard_\w+)=.*", r"\1=None", p) for p in old]
        assert [p for p in new if p in old] == old, name
        positional = [p for p in old if p.startswith("POSITIONAL")]
        assert new[: len(positional)] == positional, name
        assert all("=" in p or p.startswith("VAR") for p in new if p not in old), name


def test_every_flag_and_environment_variable_remains():
    for command, flags in RECORDED["flags"].items():
        assert not set(flags) - set(record.flags(command))
    # That one turned off what is now gone, so a program that sets it still gets what it asks for.
    gone = set(RECORDED["environment"]["variables"]) - set(record.variables())
    assert gone == {"DPJAX_FIND_SLOW_RANKS"}


# What a loss may return


def weighted_scalar(params, batch, ctx):
    weight = batch["tokens"] * ctx.mask[:, None]
    total = (errors(params, batch) * weight).sum()
    return dpjax.Output(total / jnp.maximum(weight.sum(), 1), weight.sum())


def with_penalty(params, batch):
    return errors(params, batch).mean(1) + 0.1 * (params["w"] ** 2).sum()


LOSSES = {
    "per row": (lambda p, b: errors(p, b).mean(1), mean_error, 13),
    "fewer rows than devices": (errors, mean_error, 3),
    "per token": (lambda p, b: dpjax.Output(errors(p, b), b["tokens"]), token_mean, 13),
    "scalar": (mean_error, mean_error, 12),
    "scalar with a weight": (weighted_scalar, token_mean, 13),
    "a penalty in each row": (with_penalty, lambda p, b: with_penalty(p, b).mean(), 13),
    "ctx by keyword": (lambda p, b, *, ctx: errors(p, b) * ctx.mask[:, None], mean_error, 13),
    "a third parameter with a default": (lambda p, b, k=1.0: k * errors(p, b), mean_error, 13),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_gives_the_one_device_result(name):
    check(*LOSSES[name])


def test_metrics_are_averaged_by_their_weights():
    def loss_fn(params, batch, ctx):
        e, x = errors(params, batch), batch["x"]
        metrics = {
            "like": jnp.sqrt(e),
            "other": x > 0,
            "pair": (x[:, 0], abs(x[:, 1])),
            "constant": (params["b"] ** 2).sum(),
            "masked": (x[:, 2] * ctx.mask).sum() / jnp.maximum(ctx.mask.sum(), 1),
        }
        return dpjax.Output(e, weight=batch["tokens"], metrics=metrics)

    init, step = build(loss_fn)
    batch = rows(13)
    e, x = np.asarray(errors(PARAMS, batch)), batch["x"]
    expected = {
        "loss": np.average(e, weights=batch["tokens"]),
        "like": np.average(np.sqrt(e), weights=batch["tokens"]),
        "other": (x > 0).mean(),
        "pair": np.average(x[:, 0], weights=abs(x[:, 1])),
        "constant": (PARAMS["b"] ** 2).sum(),
        "masked": x[:, 2].mean(),
    }
    assert_close(step(init(PARAMS), batch)[1], expected)


def test_a_batch_of_no_weight_changes_nothing():
    init, step = build(LOSSES["per token"][0], optax.adamw(0.1))
    state, metrics = step(init(PARAMS), rows(8) | {"tokens": np.zeros((8, 4), bool)})
    assert_close((state.params, state.opt_state), (PARAMS, init(PARAMS).opt_state), 0)
    assert (float(metrics["loss"]), int(state.step)) == (0, 1)


def test_model_state_is_made_equal():
    def loss_fn(params, batch, ctx):
        mean = ctx.mask @ batch["x"] / jnp.maximum(ctx.mask.sum(), 1)
        seen = ctx.model_state["seen"] + lax.psum(ctx.mask.sum(), ctx.axis)
        new = ctx.model_state | {"mean": mean, "seen": seen}
        return dpjax.Output(errors(params, batch), model_state=new)

    init, step = build(loss_fn)
    first, batch = {"mean": np.zeros(3), "seen": 2, "frozen": np.arange(2.0)}, rows(13)
    state, _ = step(init(PARAMS, model_state=first), batch)
    assert_close(state.model_state, first | {"mean": batch["x"].mean(0), "seen": 15})
    assert_close(state.params, after([batch]))


def test_with_global_batch_false_micro_batches_see_model_state_in_turn():
    def loss_fn(params, batch, ctx):
        return dpjax.Output(errors(params, batch), model_state=2 * ctx.model_state + 1)

    init, step = build(loss_fn, accumulate=3, global_batch=False)
    assert int(step(init(PARAMS, model_state=0), rows(12))[0].model_state) == 7


# The context


def by_psum(h, ctx):
    return lax.psum(ctx.mask @ h, ctx.axis) / lax.psum(ctx.mask.sum(), ctx.axis)


def by_all_reduce(h, ctx):
    total, count = dpjax.all_reduce((ctx.mask @ h, ctx.mask.sum()), ctx.axis)
    return total / count


def by_all_gather(h, ctx):
    h, mask = lax.all_gather((h, ctx.mask), ctx.axis, tiled=True)
    return mask @ h / mask.sum()


def by_ragged(h, ctx):
    everyone = dpjax.all_gather_ragged(h, ctx.mask.sum(), ctx.axis)
    return everyone.values.sum(0) / everyone.total


@pytest.mark.parametrize("mean", [by_psum, by_all_reduce, by_all_gather, by_ragged])
def test_a_loss_with_its_own_collective(mean):
    def loss_fn(params, batch, ctx):
        h = forward(params, batch["x"])
        return (h - mean(h, ctx) - batch["y"]) ** 2

    def objective(params, batch):
        h = forward(params, batch["x"])
        return ((h - h.mean(0) - batch["y"]) ** 2).mean()

    check(loss_fn, objective, 13)


def test_negatives_from_all_devices():
    def loss_fn(params, batch, ctx):
        keys = dpjax.all_gather_ragged(batch["y"], ctx.mask.sum(), ctx.axis)
        logits = forward(params, batch["x"]) @ keys.values.T
        logits = jnp.where(jnp.arange(len(keys.values)) < keys.total, logits, -1e9)
        own = keys.offsets[lax.axis_index(ctx.axis)] + jnp.arange(len(logits))
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.where(ctx.mask, own, 0))

    def objective(params, batch):
        return -jnp.diag(jax.nn.log_softmax(forward(params, batch["x"]) @ batch["y"].T)).mean()

    check(loss_fn, objective, 13)


# Models


@pytest.mark.slow
def test_linen_batch_norm():
    class Net(nn.Module):
        norm: type

        @nn.compact
        def __call__(self, x, mask=None):
            layer = self.norm(use_running_average=False, momentum=0.5, name="norm")
            return layer(jnp.tanh(nn.Dense(4)(x)), mask=mask)

    def apply(norm, params, stats, batch, mask=None):
        y, stats = Net(norm).apply(
            {"params": params, **stats}, batch["x"], mask, mutable=["batch_stats"]
        )
        return (y - batch["y"]) ** 2, stats

    def loss_fn(params, batch, ctx):
        losses, stats = apply(dpjax.linen.BatchNorm, params, ctx.model_state, batch, ctx.mask)
        return dpjax.Output(losses, model_state=stats)

    def objective(params):
        losses, stats = apply(nn.BatchNorm, params, variables, batch)
        return losses.mean(), stats

    batch = rows(13)
    variables = jax.jit(Net(dpjax.linen.BatchNorm).init)(jax.random.key(0), batch["x"])
    params = variables.pop("params")
    init, step = build(loss_fn)
    state, _ = step(init(params, model_state=variables), batch)
    grads, stats = jax.jit(jax.grad(objective, has_aux=True))(params)
    assert_close(state.params, jax.tree.map(lambda p, g: p - 0.1 * g, params, grads))
    assert_close(state.model_state, stats)


@pytest.mark.slow
def test_nnx_split_update_and_evaluate():
    nnx = need_nnx()

    class Model(nnx.Module):
        def __init__(self, norm):
            rngs = nnx.Rngs(0)
            self.norm, self.linear = norm(3, momentum=0.5, rngs=rngs), nnx.Linear(3, 4, rngs=rngs)

        def __call__(self, batch, mask=None):
            return (self.linear(self.norm(batch["x"], mask=mask)) - batch["y"]) ** 2

    def losses(model, batch, ctx):
        return model(batch, ctx.mask)

    model, plain, batch = Model(dpjax.nnx.BatchNorm), Model(nnx.BatchNorm), rows(13)
    loss_fn, params, model_state = dpjax.nnx.split(model, losses)
    init, step = build(loss_fn)
    state, _ = step(init(params, model_state=model_state), batch)
    dpjax.nnx.update(model, state)
    grads = nnx.jit(nnx.grad(lambda m: m(batch).mean()))(plain)
    nnx.update(plain, jax.tree.map(lambda p, g: p - 0.1 * g, nnx.state(plain, nnx.Param), grads))
    assert_close(*(jax.tree.leaves(nnx.state(m)) for m in (model, plain)))

    model.eval()
    plain.eval()
    data = dpjax.batches(batch, 8, mesh=mesh_of(4))
    result = dpjax.evaluate(dpjax.nnx.split(model, losses)[0], state, data)
    assert_close(result["loss"], plain(batch).mean())


# Step options


@pytest.mark.parametrize(
    "options",
    [
        {"mesh": None},
        {"global_batch": None},
        {"accumulate": 3},
        {"bucket_bytes": 16},
        {"compression": "bf16", "tolerance": 2e-3},
        {"compression": "fp16", "tolerance": 3e-4},
        {"shard_optimizer": True},
        {"accumulate": 2, "bucket_bytes": 16, "shard_optimizer": True, "skip_nonfinite": True},
    ],
    ids=lambda options: ",".join(f"{k}={v}" for k, v in options.items()),
)
def test_an_option_keeps_the_result(options):
    check(*LOSSES["per token"], **options)


def test_a_mesh_with_other_names():
    check(errors, mean_error, 13, mesh=jax.sharding.Mesh(jax.devices()[2:5], ("replica",)))


def test_powersgd_sends_a_gradient_of_low_rank_whole_and_can_be_switched_off():
    def loss_fn(w, x):
        return (x @ w).sum(1)

    x = normal(0, 13, 16)
    init, step = build(loss_fn, compression=dpjax.PowerSGD(rank=1))
    state, _ = step(init(np.zeros((16, 16))), x)
    expected = -0.1 * np.outer(x.mean(0), np.ones(16))
    assert_close(state.params, expected)
    state, _ = build(loss_fn)[1](dataclasses.replace(state, compression=None), x)
    assert_close(state.params, 2 * expected)


TABLE = {"embed": {"table": normal(1, 100, 4)}, "b": normal(2, 4)}
LOOKUPS = {"ids": np.arange(13) ** 2 % 20, "y": normal(3, 13, 4)}


def lookup_errors(params, batch):
    return (params["embed"]["table"][batch["ids"]] + params["b"] - batch["y"]) ** 2


def lookup_mean(params, batch):
    return lookup_errors(params, batch).mean()


@pytest.mark.slow
def test_a_sparse_table():
    init, step = build(lookup_errors, sparse=["embed/table"])
    state, _ = step(init(TABLE), LOOKUPS)
    assert_close(state.params, train_plainly(lookup_mean, SGD, TABLE, [LOOKUPS])[0])


def test_skip_nonfinite_and_keeping_the_old_state():
    init, step = build(errors, skip_nonfinite=True, donate=False)
    first, bad = init(PARAMS), rows(8)
    bad["x"][5] = np.nan
    state, metrics = step(first, bad)
    assert metrics["skipped"] and int(state.step) == 1
    assert_close(state.params, PARAMS, 0)
    state, metrics = step(first, rows(8))
    assert not metrics["skipped"]
    assert_close((first.params, state.params), (PARAMS, after([rows(8)])))


def test_a_step_donates_its_state_and_not_the_users_arrays():
    init, step = ordinary()
    own = jax.tree.map(jnp.array, PARAMS)
    first = init(own)
    jax.block_until_ready(step(first, rows(8)))
    assert first.params["w"].is_deleted()
    assert_close(own, PARAMS, 0)


# Custom loops


def test_value_and_grad():
    def loss_fn(params, batch, ctx):
        metrics = {"x": batch["x"]}
        return dpjax.Output(errors(params, batch), batch["tokens"], metrics, ctx.model_state + 1)

    batch = rows(13)
    gradient = dpjax.value_and_grad(loss_fn, mesh=mesh_of(4), accumulate=2, bucket_bytes=16)
    (loss, weight, metrics, model_state), grads = gradient(PARAMS, batch, model_state=1.0)
    assert_close((loss, grads), jax.jit(jax.value_and_grad(token_mean))(PARAMS, batch))
    expected = batch["tokens"].sum(), {"x": batch["x"].mean()}, 2.0
    assert_close((weight, metrics, model_state), expected)


@pytest.mark.slow
def test_value_and_grad_gives_sparse_rows():
    gradient = dpjax.value_and_grad(lookup_errors, mesh=mesh_of(4), sparse=["embed/table"])
    output, grads = gradient(TABLE, LOOKUPS)
    assert float(output.weight) == 13 * 4
    table = grads["embed"]["table"]
    assert isinstance(table, dpjax.SparseRows) and table.num_rows == 100
    assert set(table.indices.tolist()) - {100} == set(LOOKUPS["ids"])
    grads["embed"]["table"] = table.to_dense()
    assert_close(grads, jax.jit(jax.grad(lookup_mean))(TABLE, LOOKUPS))


def test_a_step_inside_the_users_jit_and_scan():
    init, step = ordinary()

    def three_steps(state, batch):
        return lax.scan(lambda state, _: step(state, batch), state, length=3)

    run = jax.jit(three_steps, donate_argnums=0, compiler_options=step.compiler_options)
    state, metrics = run(init(PARAMS), dpjax.shard(rows(13), mesh=mesh_of(4)))
    params, losses = train_plainly(mean_error, SGD, PARAMS, [rows(13)] * 3)
    assert_close((state.params, metrics["loss"]), (params, np.array(losses)))


def test_lower_and_explain_leave_the_state_usable():
    init, step = ordinary()
    state, batch = init(PARAMS), dpjax.shard(rows(8), mesh=mesh_of(4))
    text = step.lower(state, batch).compile().as_text()
    assert "dpjax_bucket_0" in text and "dpjax_optimizer" in text
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), rows(8))
    assert isinstance(step.lower(jax.eval_shape(init, PARAMS), shapes), jax.stages.Lowered)
    assert str(step.explain(state, batch)).strip()
    assert_close(step(state, batch)[0].params, after([rows(8)]))


def test_a_state_built_by_position():
    init, step = ordinary()
    key = init(PARAMS).key
    state = dpjax.TrainState(PARAMS, SGD.init(PARAMS), None, jnp.int32(5), key)
    assert state.compression is None
    state, _ = step(state, rows(8))
    fields = state.params, state.opt_state, state.model_state, state.step, state.key
    state, _ = step(dpjax.TrainState(*fields, state.compression), rows(8, 1))
    assert_close((state.params, state.step), (after([rows(8), rows(8, 1)]), 7))


def test_values_written_into_a_state():
    init, step = build(errors, optax.inject_hyperparams(optax.sgd)(learning_rate=5.0))
    state = init(jax.tree.map(np.zeros_like, PARAMS))
    state.opt_state.hyperparams["learning_rate"] = 0.1
    state, _ = step(dataclasses.replace(state, params=PARAMS), rows(8))
    assert_close(state.params, after([rows(8)]))


# Data and evaluation


def real(batch):
    return np.asarray(batch.data)[np.asarray(batch.mask)].tolist()


@pytest.mark.parametrize("devices", [4, 3])
def test_the_shuffle_order_is_the_released_one(devices):
    assert record.order(devices) == RECORDED["order"]["all"]
    assert record.order(devices, start=4) == RECORDED["order"]["all"][4:]
    assert record.order(devices, drop_remainder=True) == RECORDED["order"]["drop_remainder"]


def test_batches_of_a_list_of_examples():
    data = dpjax.batches([{"n": n} for n in range(10)], 4, start=1)
    assert len(data) == 2
    assert dpjax.predict(lambda _, b: b["n"], None, data).tolist() == [4, 5, 6, 7, 8, 9]


def test_shard_pads_with_real_rows():
    batch = dpjax.shard(np.arange(1, 6), size=12, mesh=mesh_of(4))
    assert batch.mask.shape == (12,) and real(batch) == [1, 2, 3, 4, 5]
    assert set(np.asarray(batch.data).tolist()) == {1, 2, 3, 4, 5}


def test_training_from_a_loader():
    init, step = ordinary()
    state, loader = init(PARAMS), [rows(8), rows(8, 1), rows(3, 2)]
    for batch in dpjax.shard_batches(iter(loader), mesh=mesh_of(4)):
        state, _ = step(state, batch)
    assert_close(state.params, after(loader))


def test_a_batch_of_the_users_own_may_hide_anything():
    init, step = ordinary()
    data, mask = rows(8), np.array([1, 1, 0, 0, 0, 1, 1, 0], bool)
    data["x"][~mask] = np.nan
    sharding = jax.NamedSharding(mesh_of(4), jax.P("data"))
    state, _ = step(init(PARAMS), dpjax.Batch(*jax.device_put((data, mask), sharding)))
    assert_close(state.params, after([jax.tree.map(lambda x: x[mask], data)]))


def test_evaluate_and_predict():
    def score(params, batch):
        return {"positive": batch["x"] > 0, "error": (errors(params, batch), batch["tokens"])}

    batch, state = rows(21), ordinary()[0](PARAMS)
    data = dpjax.batches(batch, 8, mesh=mesh_of(4))
    result = dpjax.evaluate(score, state, data)
    assert all(type(x) is float for x in result.values())
    assert_close(result, {"positive": (batch["x"] > 0).mean(), "error": token_mean(PARAMS, batch)})
    result = dpjax.evaluate(LOSSES["per token"][0], PARAMS, data)
    assert_close(result, {"loss": token_mean(PARAMS, batch)})
    outputs = dpjax.predict(lambda p, b: {"y": forward(p, b["x"])}, state, data)
    assert isinstance(outputs["y"], np.ndarray)
    assert_close(outputs, {"y": forward(PARAMS, batch["x"])})


# Collectives


@pytest.mark.parametrize("check_vma", [False, True])
def test_all_reduce(check_vma):
    ops, tree = ["sum", "mean", "min", "max", "prod"], [normal(0, 4, 3), np.array([1, 2, 3, 5])]

    def reduce(x):
        return [dpjax.all_reduce(x, "data", op) for op in ops]

    expected = [[getattr(np, op)(x, 0).astype(x.dtype) for x in tree] for op in ops]
    for result in on_each(reduce, mesh_of(4), tree, check_vma=check_vma):
        assert_close(result, expected)


@pytest.mark.parametrize("method", ["auto", "padded", "sum"])
def test_all_gather_ragged(method):
    def gather(x, count):
        return dpjax.all_gather_ragged(x, count, "data", capacity=7, method=method)

    x, counts = np.arange(1, 13).reshape(4, 3), np.array([2, 0, 3, 1])
    for result in on_each(gather, mesh_of(4), x, counts):
        assert isinstance(result, dpjax.Ragged)
        expected = [[1, 2, 7, 8, 9, 10, 0], [2, 0, 3, 1], [0, 2, 2, 5], 6]
        assert [x.tolist() for x in result] == expected


@pytest.mark.slow
def test_sparse_all_reduce_in_pmap():
    def total(indices, values):
        return dpjax.sparse_all_reduce(dpjax.SparseRows(indices, values, 100), "i")

    indices, values = np.array([[7, 1], [7, 7], [100, -1]]), normal(0, 3, 2, 4)
    result = jax.tree.map(lambda x: np.asarray(x)[0], jax.pmap(total, "i")(indices, values))
    expected = np.zeros((101, 4))
    np.add.at(expected, [7, 1, 7, 7, 100, 99], values.reshape(6, 4))
    assert result.indices[:3].tolist() == [1, 7, 99] and set(result.indices[3:]) <= {100}
    assert_close(result.to_dense(), expected[:100])


def test_the_world_and_host_collectives_in_one_process():
    world, host = dpjax.init(), dpjax.host
    assert (world.rank, world.size, world.is_main, world.axis) == (0, 1, True, "data")
    assert world.device_count == world.mesh.size == jax.device_count()
    assert [x.tolist() for x in host.all_gather(np.array([2**40]))] == [[2**40]]
    assert host.all_gather_object("a") == host.gather_object("a") == [host.broadcast_object("a")]
    assert host.reduce_dict({"a": {"b": 2}}, "sum") == {"a": {"b": 2}}
    host.barrier()


# Whole programs


@pytest.mark.slow
def test_a_loop_with_checkpoints_and_progress_resumes(tmp_path, capsys):
    init, step = ordinary()

    def train(directory, stop=None):
        with dpjax.Checkpoints(directory, keep=2) as checkpoints:
            state = checkpoints.restore(init(PARAMS))
            data = dpjax.batches(rows(29), 8, start=int(state.step), mesh=mesh_of(4))
            bar = dpjax.progress(data)
            for batch in bar:
                state, metrics = step(state, batch)
                bar.show(metrics)
                checkpoints.save(state)
                if int(state.step) == stop:
                    break
            bar.write(f"ran to {state.step} with {len(data)} left at the start")
        return state.params

    train(tmp_path, stop=2)
    resumed = train(tmp_path)
    assert "ran to 4 with 2 left at the start" in "".join(capsys.readouterr())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["3", "4"]
    assert_close(resumed, train(None), 0)
    parts = [{k: x[i : i + 8] for k, x in rows(29).items()} for i in range(0, 29, 8)]
    assert_close(resumed, after(parts))


@pytest.mark.slow
def test_the_check_of_a_loss():
    def summed_over_devices(params, batch, ctx):
        return lax.psum(errors(params, batch), ctx.axis)

    matches = functools.partial(dpjax.testing.assert_matches_single_device, mesh=mesh_of(4))
    matches(errors, optax.adam(0.1), PARAMS, rows(13), accumulate=2)
    with pytest.raises(AssertionError):
        matches(summed_over_devices, SGD, PARAMS, rows(12))


JOB = """
    import json, pathlib, sys
    import dpjax, numpy as np, optax

    world, folder = dpjax.init(), pathlib.Path(sys.argv[1])
    x = np.arange(11.0)
    init, step = dpjax.make_train_step(lambda w, x: (w - x) ** 2, optax.sgd(0.25))
    with dpjax.Checkpoints(folder / "run") as checkpoints:
        state = checkpoints.restore(init(1.0 + world.rank))
        for batch in dpjax.batches(x, 8):
            state, _ = step(state, batch)
        state, _ = step(state, x[:2] if world.is_main else x[2:])
        checkpoints.save(state)
    report = {
        "w": float(state.params),
        "devices": world.device_count,
        "doubled": dpjax.predict(lambda _, x: 2 * x, state, dpjax.batches(x, 8)).tolist(),
        "lengths": [len(a) for a in dpjax.host.all_gather(np.zeros(world.rank + 1))],
        "name": dpjax.host.broadcast_object("seven" if world.is_main else None),
        "ranks": dpjax.host.reduce_dict({"mean": world.rank}),
    }
    if reports := dpjax.host.gather_object(report):
        (folder / "reports.json").write_text(json.dumps(reports))
"""


@pytest.mark.slow
def test_a_job_of_two_processes(tmp_path):
    script = jobs.write(tmp_path, JOB)
    jobs.succeed("-n", 2, "--devices-per-process", 2, script, tmp_path, cwd=tmp_path)
    w, x = 1.0, np.arange(11.0)
    for batch in x[:8], x[8:], x:
        w -= 0.5 * (w - batch.mean())
    expected = {
        "w": pytest.approx(w),
        "devices": 4,
        "doubled": (2 * x).tolist(),
        "lengths": [1, 2],
        "name": "seven",
        "ranks": {"mean": 0.5},
    }
    assert json.loads((tmp_path / "reports.json").read_text()) == [expected] * 2
    init, _ = build(lambda w, x: (w - x) ** 2)
    state = dpjax.Checkpoints(tmp_path / "run").restore(init(0.0))
    assert_close((state.params, state.step), (w, 3))
