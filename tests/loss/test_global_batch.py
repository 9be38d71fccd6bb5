"""Scalars, metrics, model state and keys, by default and with `global_batch=False`."""

import functools
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from tests.failing import raises_when_run
from tests.flax_nnx import need_nnx
from tests.loss import catalogue as losses
from tests.loss.catalogue import make_batch, make_params
from tests.oracle import Compilations, assert_close, by_hand, mesh_of, mine, normal, train
from tests.step.test_models import Net, images

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
everywhere = pytest.mark.everywhere
SGD = optax.sgd(0.1)


def gradient(loss_fn, params, batch, devices=4, **options):
    output, grads = dpjax.value_and_grad(loss_fn, mesh=mesh_of(devices), **options)(
        params, mine(batch)
    )
    return output.loss, grads


@everywhere
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_sum_is_the_total(accumulate):
    x = np.arange(1.0, 9.0)
    assert gradient(lambda w, x: (w * x).sum(), 1.0, x, accumulate=accumulate) == (36, 36)


@pytest.mark.parametrize(("accumulate", "mean"), [(1, 9), (2, 4.5)])
def test_false_takes_the_mean_over_devices(accumulate, mean):
    def loss_fn(w, x):
        return dpjax.Output((w * x).sum(), metrics={"most": x.max()})

    fn = dpjax.value_and_grad(loss_fn, mesh=mesh_of(4), accumulate=accumulate, global_batch=False)
    output, grad = fn(1.0, np.arange(1.0, 9.0))
    assert (grad, output.metrics["most"]) == (mean, 5 if accumulate == 1 else 4.5)


@pytest.mark.parametrize("name", ["flax_batch_norm", "simclr", "normalised_advantages"])
def test_false_lets_each_device_see_its_own_rows(name):
    loss_fn, params, batch = losses.EVERY[name], make_params(), make_batch(16)
    shares = jax.tree.map(lambda x: x.reshape(4, 4, *x.shape[1:]), batch)
    expected = jax.value_and_grad(lambda p: jax.vmap(loss_fn, (None, 0))(p, shares).mean())
    assert_close(gradient(loss_fn, params, batch, global_batch=False), jax.jit(expected)(params))


@pytest.mark.slow
def test_false_keeps_the_statistics_that_each_device_normalised_with():
    model, (batch,) = Net(nn.BatchNorm), images(16)
    state = model.init(jax.random.key(0), batch["x"])
    params = state.pop("params")

    def loss_fn(params, x):
        y, new = model.apply({"params": params, **state}, x, mutable=["batch_stats"])
        return dpjax.Output((y**2).mean(), model_state=new)

    each = jax.vmap(loss_fn, (None, 0))(params, batch["x"].reshape(4, 4, 2, 3)).model_state
    result, _ = train(
        loss_fn, SGD, params, [batch["x"]], state, mesh=mesh_of(4), global_batch=False
    )
    assert_close(result.model_state, jax.tree.map(lambda x: x.mean(0), each))


@pytest.mark.slow
@pytest.mark.parametrize("flatten", [False, True])
def test_losses_with_time_first(flatten):
    """Each of four devices has three rows, and a row has three steps."""

    def loss_fn(p, b):
        own, real = losses.token_losses(p, b).T, b["real"].T
        return dpjax.Output(own.ravel(), real.ravel()) if flatten else dpjax.Output(own, real)

    params, batch = make_params(), make_batch(10)
    expected = jax.value_and_grad(losses.token_mean)(params, batch)
    assert_close(gradient(loss_fn, params, batch), expected)


def scores(params, batch):
    guess = losses.logits(params, batch["x"]).argmax(1)
    confusion = jnp.zeros((5, 5), int).at[batch["label"], guess].add(1)
    errors = losses.value(params, batch["x"]) - batch["y"]
    return {
        "most": batch["y"].max(),
        "least": batch["tokens"].min(0),
        "count": (batch["y"] >= 0).sum(),
        "negative count": -batch["tokens"].sum(),
        "rows": len(guess),
        "any": (batch["y"] > 1).any(),
        "confusion": confusion,
        "recall": (jnp.diag(confusion) / jnp.maximum(confusion.sum(1), 1)).mean(),
        "nested": {"rmse": jnp.sqrt((errors**2).mean()), "mean": batch["x"].mean(0)},
        "perplexity": jnp.exp(losses.token_mean(params, batch)),
        "largest by class": jax.ops.segment_max(batch["tokens"][:, 0], batch["label"], 5),
        "scale": params["scale"],
    }


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize(("rows", "accumulate"), [(20, 1), (13, 1), (13, 2), (3, 1)])
def test_metrics_without_rows(rows, accumulate):
    """With 20 rows a device has five, as many as there are classes."""

    def loss_fn(p, b):
        return dpjax.Output(losses.token_losses(p, b), b["real"], scores(p, b))

    fn = dpjax.value_and_grad(loss_fn, mesh=mesh_of(4), accumulate=accumulate)
    params, batch = make_params(), make_batch(rows)
    assert_close(fn(params, mine(batch))[0].metrics, jax.jit(scores)(params, batch))


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("batch_size", [7, 40])
def test_evaluate_gives_what_one_batch_of_everything_gives(batch_size):
    params, data = make_params(), make_batch(101)
    result = dpjax.evaluate(scores, params, dpjax.batches(data, batch_size))
    assert_close(result, jax.jit(scores)(params, data))
    assert (type(result["count"]), type(result["most"])) == (int, float)
    result = dpjax.evaluate(losses.soft_dice, params, dpjax.batches(data, batch_size))
    assert_close(result, {"loss": losses.soft_dice(params, data)})


def test_evaluate_over_sequences_of_different_lengths():
    batches = [normal(0, 9, 2), normal(1, 17, 5)]
    entries = np.concatenate(batches, axis=None)
    result = dpjax.evaluate(lambda _, x: {"m": x.sum() / (x > 0).sum()}, None, batches)
    assert_close(result["m"], entries.sum() / (entries > 0).sum())
    for fn in (lambda _, x: {"m": x.max(0)}, lambda _, x: {"m": jnp.sqrt((x**2).mean())}):
        with pytest.raises(ValueError, match="Pad the rows of all batches to one shape"):
            dpjax.evaluate(fn, None, batches)


@pytest.mark.slow
@everywhere
def test_evaluate_and_predict_with_rows_that_see_their_batch():
    def ranks(_, x):
        return {"rank": jnp.argsort(jnp.argsort(x)), "centred": x - x.mean()}

    x = normal(0, 21)
    expected = jax.tree.map(lambda *a: np.concatenate(a), ranks(0, x[:16]), ranks(0, x[16:]))
    assert_close(dpjax.predict(ranks, None, dpjax.batches(x, 16)), expected)
    result = dpjax.evaluate(ranks, None, dpjax.batches(x, 16))
    assert_close(result, jax.tree.map(np.mean, expected))


def test_positions_that_are_returned_are_positions_in_the_batch():
    args = lambda _, x: jnp.arange(len(x)), None, dpjax.batches(np.ones(19), 16)
    assert dpjax.predict(*args).tolist() == [*range(16), *range(3)]


@pytest.mark.slow
@everywhere
def test_a_statistic_that_is_no_sum_is_the_whole_datasets():
    def statistics(_, x):
        return {"median": jnp.median(x), "variance": x.var(), "last": x[-1], "each": x > 0}

    x = normal(0, 21) + np.arange(21, dtype=np.float32)
    expected = statistics(None, x) | {"each": (x > 0).mean()}
    for size in (21, 8):
        assert_close(dpjax.evaluate(statistics, None, dpjax.batches(x, size)), expected, 1e-4)


@pytest.mark.parametrize(
    "fn",
    [
        lambda _, x: {"a": (x * jax.random.normal(jax.random.key(0), x.shape)).sum()},
        lambda _, x: {"total": x.sum() / max(len(x), 10), "each": (x - x.mean()) ** 2},
    ],
    ids=["a fixed key", "coupling beside a sum"],
)
def test_what_differs_from_batch_to_batch_is_the_whole_datasets(fn):
    x = normal(0, 13)
    assert_close(dpjax.evaluate(fn, None, dpjax.batches(x, 8)), jax.tree.map(np.mean, fn(None, x)))


def test_evaluate_branches_on_the_whole_datasets_count():
    def halved_if_few(_, x):
        return {"total": x.sum() * (0.5 if len(x) < 2 else 1.0)}

    def halved_if_many(_, x):
        return {"total": x.sum() * (0.5 if len(x) > 30 else 1.0)}

    assert dpjax.evaluate(halved_if_few, None, dpjax.batches(np.ones(33), 16)) == {"total": 33}
    assert dpjax.evaluate(halved_if_few, None, dpjax.batches(np.ones(1), 16)) == {"total": 0.5}
    with pytest.raises(ValueError, match="something else on all 33 rows"):
        dpjax.evaluate(halved_if_many, None, dpjax.batches(np.ones(33), 16))
    with pytest.raises(ValueError, match="something else on all 33 rows"):
        dpjax.evaluate(lambda _, x: {"many": len(x) > 30}, None, dpjax.batches(np.ones(33), 16))


@everywhere
@pytest.mark.parametrize("accumulate", [2, 1])
def test_a_scalar_with_a_scalar_weight_is_that_scalar(accumulate):
    def loss_fn(w, x):
        rmse = jnp.sqrt(((w * x) ** 2).mean())
        metrics = {"rmse": (rmse, len(x)), "unweighted": (rmse, (x < 0).sum())}
        return dpjax.Output((w * x).sum(), (x > 0).sum(), metrics)

    fn, x = (
        dpjax.value_and_grad(loss_fn, mesh=mesh_of(3), accumulate=accumulate),
        np.arange(1.0, 17),
    )
    output, grad = fn(1.0, mine(x))
    metrics = {"rmse": np.sqrt((x**2).mean()), "unweighted": 0}
    assert_close((output[:3], grad), ((136, 16, metrics), 136))
    output, grad = fn(1.0, mine(0 * x))
    assert_close((output.loss, output.weight, grad), (0, 0, 0))
    result = dpjax.evaluate(loss_fn, 1.0, dpjax.batches(x, 5))
    assert np.isnan(result.pop("unweighted"))
    assert_close(result, {"loss": 136, "rmse": metrics["rmse"]})


def test_a_pair_of_loss_and_metrics_is_an_output():
    def loss_fn(w, x):
        return (w * x).mean(), {"most": x.max()}

    x = np.arange(13.0)
    assert_close(dpjax.value_and_grad(loss_fn)(1.0, x)[0].metrics, {"most": 12})
    assert_close(dpjax.evaluate(loss_fn, 1.0, dpjax.batches(x, 8)), {"loss": 6, "most": 12})
    dpjax.testing.assert_matches_single_device(loss_fn, SGD, 1.0, x)


def test_rows_divided_by_a_count_that_one_device_has_no_part_in():
    def loss_fn(w, x):
        return (w * x * (x > 9) / (x > 9).sum()).sum()

    assert_close(gradient(loss_fn, 1.0, np.arange(13.0), accumulate=2), (11, 11))


def check_training(loss_fn, params, state, batches, **options):
    """`loss_fn(params, state, batch) -> (loss, state)` under SGD."""

    def adapted(params, batch, ctx):
        loss, state = loss_fn(params, ctx.model_state, batch)
        return dpjax.Output(loss, model_state=state)

    result, _ = train(adapted, SGD, params, batches, state, mesh=mesh_of(4), **options)
    one_device = jax.jit(jax.grad(loss_fn, has_aux=True))
    for batch in batches:
        grads, state = one_device(params, state, batch)
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
    assert_close((result.params, result.model_state), (params, state))


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("fast", [True, False])
def test_flaxs_own_batch_norm_with_its_statistics(fast):
    model, batches = Net(functools.partial(nn.BatchNorm, use_fast_variance=fast)), images(13, 3, 8)

    def loss_fn(params, state, batch):
        y, state = model.apply({"params": params, **state}, batch["x"], mutable=["batch_stats"])
        return ((y - batch["y"]) ** 2).mean(), state

    state = model.init(jax.random.key(0), batches[0]["x"])
    check_training(loss_fn, state.pop("params"), state, batches)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("mode", ["ema", "batch"])
def test_equinoxs_own_batch_norm(mode):
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", momentum=0.5, mode=mode)
    params, static = eqx.partition(norm, eqx.is_inexact_array)

    def loss_fn(params, state, batch):
        layer = jax.vmap(eqx.combine(params[0], static), (0, None), (0, None), "batch")
        y, state = layer(batch["x"] @ params[1], state)
        return ((y - batch["y"]) ** 2).mean(), state

    check_training(loss_fn, (params, normal(0, 3, 4)), state, images(13, 8))


@pytest.mark.slow
def test_nnxs_own_batch_norm():
    nnx = need_nnx()
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=nnx.Rngs(0)), nnx.BatchNorm(4, rngs=nnx.Rngs(0)))

    def loss(model, batch):
        return ((model(batch["x"]) - batch["y"]) ** 2).mean()

    loss_fn, params, state = dpjax.nnx.split(model, loss)
    (batch,) = images(13)
    output, grads = dpjax.value_and_grad(loss_fn)(params, batch, model_state=state)
    expected = nnx.grad(loss)(model, batch), nnx.state(model, nnx.BatchStat)
    assert_close(*map(jax.tree.leaves, ((grads, output.model_state), expected)))


def running_statistics(w, state, x):
    state = {
        "mean": 0.9 * state["mean"] + 0.1 * (w * x).mean(),
        "most": jnp.maximum(state["most"], x.max()),
        "seen": state["seen"] + len(x),
        "teacher": 0.5 * state["teacher"] + 0.5 * w,
    }
    return ((w * x - state["teacher"]) ** 2).mean(), state


@everywhere
@pytest.mark.parametrize("options", [{"accumulate": 4}, {}], ids=str)
def test_model_state_is_updated_once_from_the_whole_batch(options):
    state = {"mean": 0.0, "most": -9.0, "seen": 0, "teacher": 3.0}
    check_training(running_statistics, 1.0, state, [normal(0, 21), normal(1, 5)], **options)


def test_model_state_that_would_be_rounded_at_every_step_is_refused():
    def loss_fn(w, x, ctx):
        return dpjax.Output(w * x, model_state={"total": ctx.model_state["total"] + x.sum()})

    with pytest.raises(ValueError, match=r"\['total'\] starts as bfloat16.*Give init a float32"):
        train(loss_fn, SGD, 1.0, [np.ones(8)], {"total": jnp.bfloat16(0)})


@pytest.mark.slow
def test_a_key_in_the_model_state_draws_as_on_one_device():
    def loss_fn(w, key, x):
        key, own = jax.random.split(key)
        return ((w * x - jax.random.normal(own, x.shape)) ** 2).mean(), key

    args = loss_fn, 1.0, jax.random.PRNGKey(0), [normal(0, 13, 2), normal(1, 8, 2)]
    check_training(*args)


def diffusion(params, batch, ctx):
    def one(key, x):
        time_key, noise_key = jax.random.split(key)
        t, noise = jax.random.uniform(time_key), jax.random.normal(noise_key, x.shape)
        return ((losses.hidden(params, (1 - t) * x + t * noise) - noise) ** 2).sum()

    return jax.vmap(one)(ctx.row_keys, batch["x"]).mean() * (1 + ctx.step)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize(("devices", "accumulate"), [(1, 1), (3, 2), (8, 1)])
def test_row_keys_follow_the_seed_the_step_and_the_row(devices, accumulate):
    params, batches = make_params(), [make_batch(13, seed) for seed in range(2)]
    state, _ = train(diffusion, SGD, params, batches, mesh=mesh_of(devices), accumulate=accumulate)
    for step, batch in enumerate(batches):
        key = jax.random.fold_in(jax.random.wrap_key_data(np.asarray(state.key)), step)
        key = jax.random.fold_in(key, np.uint32(2**32 - 1))
        keys = jnp.stack([jax.random.fold_in(key, row) for row in range(13)])
        grads = jax.grad(diffusion)(params, batch, dpjax.Context(None, None, None, keys, step))
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
    assert_close(state.params, params)


@pytest.mark.slow
@everywhere
def test_row_keys_can_be_checked_and_do_not_depend_on_the_batch_size_in_predict():
    dpjax.testing.assert_matches_single_device(diffusion, SGD, make_params(), mine(make_batch(13)))

    def draw(_, x, ctx):
        return jax.vmap(jax.random.uniform)(ctx.row_keys)

    a, b = (dpjax.predict(draw, None, dpjax.batches(np.ones(21), size)) for size in (5, 16))
    assert len(set(a)) == 21 and (a == b).all()


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("accumulate", [1, 2])
def test_mixup_with_a_random_weight_and_permutation(accumulate):
    def mixup(params, batch, key):
        weight_key, order_key = jax.random.split(key)
        weight = jax.random.beta(weight_key, 2.0, 2.0)
        order = jax.random.permutation(order_key, len(batch["x"]))
        scores = losses.logits(params, weight * batch["x"] + (1 - weight) * batch["x"][order])
        a, b = (losses.cross_entropy(scores, y) for y in (batch["label"], batch["label"][order]))
        return weight * a.mean() + (1 - weight) * b.mean()

    params, batch = make_params(), make_batch(13)
    key, options = jax.random.key(0), {"accumulate": accumulate}
    ours = gradient(lambda p, b, ctx: mixup(p, b, ctx.key), params, batch, **options)
    assert_close(ours, jax.jit(jax.value_and_grad(mixup))(params, batch, key))


@everywhere
def test_extra_is_neither_donated_nor_compiled_in():
    init, step = dpjax.make_train_step(lambda w, x, ctx: (w * x * ctx.extra["by"]).sum(), SGD)
    x = mine(np.ones(5))
    other, (state, _) = init(2.0), step(init(0.0), x, {"by": 1.0})
    with Compilations() as compilations:
        state, _ = step(state, x, extra={"by": 3.0})
        state, _ = step(state, x, extra={"by": other.params})
    assert_close((state.params, other.params, compilations.count), (-3, 2, 0))
    batches = dpjax.batches(np.ones(5), 2)
    total = dpjax.evaluate(lambda _, x, ctx: {"n": x.sum() * ctx.extra}, None, batches, extra=2)
    assert total == {"n": 10}


@pytest.mark.slow
def test_gathers_with_a_mask_in_any_pattern_and_a_single_real_row():
    fn = dpjax.value_and_grad(losses.mixup_by_roll, mesh=mesh_of(4))
    params, batch = make_params(), make_batch(8)
    for mask in ([0, 1, 0, 0, 1, 1, 0, 1], [0, 0, 0, 0, 0, 1, 0, 0]):
        output, grads = fn(params, by_hand(batch, mask, mesh_of(4)))
        real = jax.tree.map(lambda x, mask=mask: x[np.array(mask, bool)], batch)
        assert_close((output.loss, grads), jax.value_and_grad(losses.mixup_by_roll)(params, real))


@pytest.mark.parametrize("name", ["token_mean", "soft_dice", "flax_batch_norm", "simclr"])
def test_a_batch_without_rows_changes_nothing(name):
    init, step = dpjax.make_train_step(losses.EVERY[name], SGD)
    state, metrics = step(init(make_params()), dpjax.shard(make_batch(0), size=16))
    assert_close((state.params, metrics["loss"]), (make_params(), 0), 0)


@pytest.mark.slow
def test_inside_jit_sums_take_any_count_and_gathers_only_a_known_one():
    params, batch = make_params(), make_batch(13)
    for loss_fn, given in ((losses.flax_batch_norm, dpjax.shard(batch)), (losses.simclr, batch)):
        fn = jax.jit(dpjax.value_and_grad(loss_fn))
        assert_close(fn(params, given)[1], jax.jit(jax.grad(loss_fn))(params, batch))
    with raises_when_run("not known inside your jit"):
        jax.block_until_ready(fn(params, dpjax.shard(batch)))


def test_an_executable_for_another_count_gives_no_plausible_numbers():
    init, step = dpjax.make_train_step(losses.mixup_by_roll, SGD)
    compiled = step.lower(init(make_params()), make_batch(16)).compile()
    state, _ = compiled(init(make_params()), dpjax.shard(make_batch(13)))
    assert np.isnan(state.params["w"]).all()


@pytest.mark.parametrize("name", ["token_mean", "root_mean_square", "flax_batch_norm"])
def test_short_batches_compile_nothing(name):
    init, step = dpjax.make_train_step(losses.EVERY[name], SGD)
    first, *rest = dpjax.batches(make_batch(37), 16)
    state, _ = step(init(make_params()), first)
    with Compilations() as compilations:
        for batch in rest:
            state, _ = step(state, batch)
    assert compilations.count == 0


def program(loss_fn, **options):
    init, step = dpjax.make_train_step(loss_fn, SGD, **options)
    text = step.lower(init(make_params()), make_batch(32)).as_text()
    collectives = re.findall(r"stablehlo\.(all_\w+|collective_\w+|reduce_scatter)", text)
    return collectives, text.count("stablehlo.dot_general")


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("name", "all_reduces"),
    [
        ("ppo", 1),
        ("learned_task_weights", 1),
        ("token_mean", 1),
        ("root_mean_square", 1),
        ("token_mean_with_weight_decay", 2),
        ("attention_with_z_loss", 2),
    ],
)
def test_denominators_from_the_data_cost_no_second_model(name, all_reduces, accumulate):
    _, products = program(losses.EVERY[name], accumulate=accumulate, global_batch=False)
    ours = program(losses.EVERY[name], accumulate=accumulate)
    assert ours == (["all_reduce"] * all_reduces, products)


def test_a_batch_norm_layer_takes_one_all_reduce_each_way():
    assert program(losses.flax_batch_norm)[0] == ["all_reduce"] * 4


@pytest.mark.parametrize(
    ("name", "accumulate", "said"),
    [("soft_dice", 2, True), ("soft_dice", 1, False), ("token_mean_with_weight_decay", 2, False)],
)
def test_explain_tells_of_a_second_forward_pass(name, accumulate, said):
    init, step = dpjax.make_train_step(losses.EVERY[name], SGD, accumulate=accumulate)
    text = str(step.explain(init(make_params()), make_batch(16)))
    assert ("accumulated in stages" in text) == said


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_a_token_mean_in_half_precision(dtype):
    def loss_fn(w, x):
        return (w.astype(dtype) * x.astype(dtype)).astype(float).sum() / (x > 0).sum()

    x = np.full((16, 4096), 30000, np.float32)
    assert gradient(loss_fn, 1.0, x)[1] == pytest.approx(30000, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("accumulate", [16, 1])
@pytest.mark.parametrize("end", [jnp.mean, lambda x: x], ids=["mean", "per row"])
def test_float16_overflows_at_the_loss_scale_where_one_device_does(end, accumulate):
    def loss_fn(w, x, scale):
        return end(scale * (w.astype(jnp.float16) * x.astype(jnp.float16)).astype(float))

    fn = dpjax.value_and_grad(
        lambda w, x, ctx: loss_fn(w, x, ctx.extra), mesh=mesh_of(4), accumulate=accumulate
    )
    x = np.float32(np.arange(64) < 16)
    for power in (15, 17, 22):
        expected = jax.grad(lambda w, s=2.0**power: loss_fn(w, x, s).mean())(1.0)
        np.testing.assert_allclose(fn(1.0, x, extra=2.0**power)[1], expected, 1e-3)


def test_a_term_that_is_switched_off_may_be_undefined_on_one_device():
    def loss_fn(w, x):
        return (w * x).mean() + 0.0 * ((w * x).sum() / (x > 6).sum())

    assert gradient(loss_fn, 1.0, np.arange(8.0)) == (3.5, 3.5)


def test_a_bad_value_is_refused():
    with pytest.raises(TypeError, match="global_batch='yes'"):
        dpjax.make_train_step(losses.summed, SGD, global_batch="yes")


@pytest.mark.parametrize("count", [8, 16])
def test_a_result_for_a_fixed_number_of_rows_is_refused(count):
    def only_row(w, x):
        return jnp.sin(w * x[0])[None]

    with pytest.raises(ValueError, match="Return one value for each row"):
        dpjax.value_and_grad(only_row)(1.0, normal(0, count))
    with pytest.raises(ValueError, match="Return one value for each row"):
        dpjax.predict(only_row, 1.0, [normal(0, count)])
