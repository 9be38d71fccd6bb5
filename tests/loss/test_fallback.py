"""What dpjax cannot split runs under plain `jit`, exactly, and says so once."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.lax import with_sharding_constraint

import dpjax
from dpjax._runtime.compat import tracing_a_loss
from tests.loss.one_device import (
    FALLBACK,
    WIDTH,
    assert_exact,
    assert_split,
    rows_of,
    says_once,
    weights,
)
from tests.oracle import assert_close, by_hand, mesh_of, mine, normal, train, train_plainly

pytestmark = pytest.mark.filterwarnings("error::UserWarning", f"ignore:this function {FALLBACK}")
everywhere = pytest.mark.everywhere
SGD = optax.sgd(0.1)


def unrolled(w, x, _=None):
    return sum(jnp.sin(x[i] @ w) @ x[i - 1] for i in range(len(x))) / len(x)


def fixed_size(w, x, _):
    return jnp.tanh(x @ w).reshape(2, 7, WIDTH).prod(0).mean()


def pairs(w, x, _):
    return jnp.tanh(x.reshape(-1, 2, WIDTH) @ w).prod(1)


def recurrent_over_rows(w, x, _):
    return lax.scan(lambda h, row: (jnp.tanh(h @ w + row),) * 2, w[0], x)[1].mean()


def through_a_ref(w, x, _):
    ref = jax.new_ref(x)
    ref[...] = ref[...] - ref[0]
    return jnp.sin(ref[...] @ w).mean()


@everywhere
@pytest.mark.parametrize("loss", [unrolled, fixed_size, recurrent_over_rows, through_a_ref])
def test_it_is_exact_and_says_once_where_and_why(loss):
    counts = (14,) if loss is fixed_size else (14, 12)
    with says_once(rf"{FALLBACK}.*test_fallback\.py:\d+ \(.*compiles again\. (Use|If|Write)"):
        assert_exact(loss, counts)


@pytest.mark.parametrize("devices", [4, 3])
def test_rows_in_pairs_that_devices_would_cut_apart(devices):
    with says_once(FALLBACK):
        assert_exact(pairs, (12,), devices)


def test_on_one_device_nothing_is_lost_and_nothing_said():
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_exact(unrolled, devices=1)


@pytest.mark.slow
def test_xla_splits_the_work():
    def flops(devices):
        init, step = dpjax.make_train_step(
            lambda w, x: jnp.tanh(x @ w @ w).reshape(2, 30, -1).prod(0).mean(),
            SGD,
            mesh=mesh_of(devices),
        )
        x, w = np.ones((60, 64), np.float32), np.ones((64, 64), np.float32)
        return step.lower(init(w), x).compile().cost_analysis()["flops"]

    with says_once(FALLBACK):
        assert flops(8) < 0.3 * flops(1)


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ({"accumulate": 2}, "accumulate=2"),
        ({"compression": "bf16"}, "compression='bf16'"),
        ({"compression": dpjax.PowerSGD(1)}, r"compression=PowerSGD\(rank=1\)"),
        ({"bucket_bytes": 64}, "bucket_bytes=64"),
        ({"sparse": ["w"]}, r"sparse=\['w'\]"),
    ],
)
def test_an_option_that_it_cannot_honour_is_refused_by_name(option, named):
    init, step = dpjax.make_train_step(lambda p, x: unrolled(p["w"], x), SGD, **option)
    state = init({"w": weights()})
    with pytest.raises(ValueError, match=rf"^{named} cannot.*fallback\.py:\d+.*global_batch=False"):
        step(state, rows_of(13))
    assert_close(state.params["w"], weights(), 0)


def two_layers(params, x):
    return unrolled(params["w"], jnp.tanh(x @ params["wide"]) @ params["odd"][:, :WIDTH])


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize(
    "options",
    [
        {"shard_optimizer": True, "norms": True, "skip_nonfinite": True},
        {"shard_params": True},
        {"shard_params": 2},
    ],
    ids=str,
)
def test_it_keeps_the_states_layout(options):
    params = {"w": weights(), "wide": normal(2, WIDTH, 5) / 2, "odd": normal(3, 5, 7) / 2}
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5, momentum=0.9))
    options = {"mesh": mesh_of(4)} | options
    if dpjax.init().device_count == 2 and options.get("shard_params") == 2:
        options["shard_params"] = True
    first = dpjax.make_train_step(two_layers, optimizer, **options)[0](params)
    state, losses = train(two_layers, optimizer, params, [rows_of(5), rows_of(6)], **options)
    assert jax.tree.all(
        jax.tree.map(lambda a, b: a.sharding.is_equivalent_to(b.sharding, a.ndim), first, state)
    )
    whole = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh_of(4), jax.P()))(state.params)
    assert_close(
        (whole, losses), train_plainly(two_layers, optimizer, params, [rows_of(5), rows_of(6)])
    )


@pytest.mark.slow
def test_a_line_search_and_frozen_parameters():
    params, x = {"w": weights(), "scale": np.int32(2)}, rows_of(5)
    optimizer = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5))
    state, _ = train(
        lambda p, x: p["scale"] * unrolled(p["w"], x), optimizer, params, [x], trainable=["w"]
    )

    def loss(w):
        return 2 * unrolled(w, x)

    value, grad = jax.value_and_grad(loss)(weights())
    updates, _ = optimizer.update(
        grad, optimizer.init(weights()), weights(), value=value, grad=grad, value_fn=loss
    )
    assert_close(state.params, {"w": weights() + updates, "scale": 2})


def everything(w, x, ctx):
    """Five rows are as many as the histogram has bins."""
    carry = ctx.model_state["carry"].values
    losses = jnp.stack([jnp.sin(x[i] @ w + carry[i]) for i in range(len(x))])
    metrics = {
        "like the loss": abs(losses),
        "per row": x[:, 0],
        "weighted": (x[:, 0], x[:, 1] > 0),
        "count": (x > 0).sum(),
        "histogram": jnp.bincount((x > 0).sum(1), length=5),
        "listed": dpjax.PerRow(x[:, 1] + jax.vmap(jax.random.uniform)(ctx.row_keys)),
    }
    state = {"carry": dpjax.PerRow(carry + x[:, 0]), "seen": ctx.model_state["seen"] + len(x)}
    return dpjax.Output(losses, x > 0, metrics, state)


@pytest.mark.slow
@pytest.mark.parametrize("count", [5, 0])
def test_weights_metrics_and_model_state(count):
    x, carry = rows_of(5), np.arange(5.0)
    init, step = dpjax.make_train_step(everything, SGD, mesh=mesh_of(3))
    state = init(weights(), model_state={"carry": dpjax.PerRow(carry), "seen": 1})
    state, metrics = step(state, dpjax.shard(x[:count], size=5, mesh=mesh_of(3)))
    if not count:
        assert_close((state.params, metrics["loss"]), (weights(), 0), 0)
        assert_close(state.model_state, {"carry": dpjax.PerRow(carry), "seen": 1}, 0)
        return

    def loss(w):
        return jnp.sin(x @ w + carry[:, None]).mean(where=x > 0)

    assert (metrics.pop("listed") - x[:, 1]).std() > 0.1
    expected = {
        "loss": loss(weights()),
        "like the loss": abs(np.sin(x @ weights() + carry[:, None])).mean(where=x > 0),
        "per row": x[:, 0].mean(),
        "weighted": x[:, 0].mean(where=x[:, 1] > 0),
        "count": (x > 0).sum(),
        "histogram": np.bincount((x > 0).sum(1), minlength=5),
    }
    assert_close((metrics, state.params), (expected, weights() - 0.1 * jax.grad(loss)(weights())))
    assert_close(state.model_state, {"carry": dpjax.PerRow(carry + x[:, 0]), "seen": 6})


def test_a_mask_in_any_pattern_that_hides_anything():
    x, mask = rows_of(8), np.array([0, 1, 0, 0, 1, 1, 0, 1], bool)
    batch = by_hand(np.where(mask[:, None], x, np.nan), mask, mesh_of(4))
    output, grad = dpjax.value_and_grad(unrolled, mesh=mesh_of(4))(weights(), batch)
    assert_close((output.loss, grad), jax.value_and_grad(unrolled)(weights(), x[mask]))


@pytest.mark.slow
@everywhere
def test_evaluate_and_predict():
    def each(w, x):
        return jnp.stack([jnp.sin(row @ w) for row in x])

    x = rows_of(11)
    data, expected = dpjax.batches(x, 8), np.sin(x @ weights())
    assert_close(dpjax.predict(each, weights(), data), expected)
    assert_close(dpjax.evaluate(each, weights(), dpjax.batches(x, 8)), {"loss": expected.mean()})
    result = dpjax.evaluate(
        lambda w, x: {"most": each(w, x).max(), "n": len(x)}, weights(), dpjax.batches(x, 8)
    )
    assert_close(result, {"most": expected.max(), "n": 11})


def test_explain_and_a_lowered_step():
    init, step = dpjax.make_train_step(unrolled, SGD)
    assert "runs under plain jit, because" in str(step.explain(init(weights()), rows_of(8)))
    compiled = step.lower(init(weights()), rows_of(8)).compile()
    assert np.isnan(compiled(init(weights()), dpjax.shard(rows_of(5)))[0].params).all()


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}], ids=str)
def test_an_error_of_one_device_is_shown_as_itself(options):
    fn = dpjax.value_and_grad(lambda w, x: (x @ w[:3]).mean() + x.reshape(5), **options)
    with pytest.raises(TypeError, match="dot_general requires") as caught:
        fn(weights(), rows_of(13))
    assert caught.value.__context__ is None
    fn = dpjax.value_and_grad(lambda w, x: pairs(w, x, None), **options)
    with pytest.raises(TypeError, match=r"shape \(13, 4\)"):
        fn(weights(), rows_of(13))


def test_an_error_in_the_backward_pass_is_shown_as_itself():
    def loss_fn(w, x):
        return lax.while_loop(lambda y: y.sum() < 0, jnp.exp, w).sum() * x

    with pytest.raises(ValueError, match="^Reverse-mode differentiation does not work"):
        dpjax.value_and_grad(loss_fn, accumulate=2)(weights(), np.ones(16))


def test_a_failure_to_rewrite_is_no_failure_to_train(monkeypatch):
    def fail(*_):
        raise RuntimeError("a rule is broken")

    monkeypatch.setattr("dpjax._partition.rows.parts.masked", fail)
    with says_once("could not be rewritten, with RuntimeError: a rule is broken"):
        assert_exact(lambda w, x, _: jnp.sin(x @ w).mean())


def test_own_collectives_cannot_run_there_and_are_refused():
    def loss_fn(w, x, ctx):
        return lax.pmean(unrolled(w, x), ctx.axis)

    with pytest.raises(ValueError, match="own collectives.*global_batch=False"):
        dpjax.value_and_grad(loss_fn)(weights(), rows_of(16))
    with pytest.raises(TypeError, match="cannot reshape"):
        dpjax.value_and_grad(lambda w, x: lax.psum(w, "data").reshape(3))(weights(), rows_of(16))


def logical(x):
    with nn.logical_axis_rules([("batch", "data")]):
        return nn.with_logical_constraint(x, ("batch", None))


CONSTRAINTS = {
    "a spec": lambda x: lax.with_sharding_constraint(x, jax.P("data")),
    "other axes": lambda x: lax.with_sharding_constraint(x, jax.P("batch", "model")),
    "a sharding": lambda x: lax.with_sharding_constraint(
        x, jax.NamedSharding(mesh_of(3), jax.P("data"))
    ),
    "logical": logical,
    "under jit and remat": jax.checkpoint(
        jax.jit(lambda x: lax.with_sharding_constraint(x, jax.P("data")))
    ),
}


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_a_sharding_constraint_does_no_harm(name):
    def loss(w, x, _=None):
        return jnp.sin(CONSTRAINTS[name](x @ w)).mean()

    fn = dpjax.value_and_grad(loss, mesh=mesh_of(3), accumulate=2)
    for count in (18, 13):
        expected = jax.grad(lambda w, n=count: jnp.sin(rows_of(n) @ w).mean())(weights())
        with jax.set_mesh(mesh_of(3)):
            assert_close(fn(weights(), rows_of(count))[1], expected)
    assert_split(loss)


def test_nor_does_it_under_plain_jit():
    def loss(w, x, _=None):
        return unrolled(w, CONSTRAINTS["other axes"](x))

    grad = dpjax.value_and_grad(loss)(weights(), rows_of(5))[1]
    assert_close(grad, jax.grad(unrolled)(weights(), rows_of(5)))


def test_constraints_are_ignored_only_in_a_loss():
    def misplace():
        with jax.set_mesh(mesh_of(3)), pytest.raises(ValueError, match="model"):
            lax.with_sharding_constraint(jnp.ones(3), jax.P("model"))

    with tracing_a_loss("data"), ThreadPoolExecutor() as other_thread:
        other_thread.submit(misplace).result()
    assert lax.with_sharding_constraint is with_sharding_constraint


def test_a_metric_that_may_be_as_long_as_a_fixed_batch_by_chance_is_refused():
    def loss_fn(w, x):
        z = x.reshape(4, 4) @ w
        return z.mean(), {"active": (z > 0).sum(0)}

    with pytest.raises(ValueError, match=r"metrics\['active'\] has 4 entries.*cannot tell"):
        dpjax.value_and_grad(loss_fn)(weights(), rows_of(4))


PLACED = {
    "an inner shard_map": lambda x: jax.shard_map(
        jnp.negative, mesh=mesh_of(3), in_specs=jax.P("data"), out_specs=jax.P("data")
    )(x),
    "a spec, imported by name": lambda x: -with_sharding_constraint(x, jax.P("data")),
    "a sharding, imported by name": lambda x: (
        -with_sharding_constraint(x, jax.NamedSharding(mesh_of(3), jax.P("data")))
    ),
    "a jit with shardings": lambda x: jax.jit(
        jnp.negative, out_shardings=jax.NamedSharding(mesh_of(3), jax.P("data"))
    )(x),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PLACED)
def test_other_ways_of_placing_arrays_work_under_plain_jit(name):
    fn = dpjax.value_and_grad(lambda w, x: jnp.sin(PLACED[name](x @ w)).mean(), mesh=mesh_of(3))
    with says_once(FALLBACK):
        grad = fn(weights(), mine(rows_of(12)))[1]
    assert_close(grad, jax.grad(lambda w: jnp.sin(-rows_of(12) @ w).mean())(weights()))
    dpjax.testing.assert_matches_single_device(
        lambda w, x: jnp.sin(PLACED[name](x @ w)).mean(),
        SGD,
        weights(),
        rows_of(12),
        mesh=mesh_of(3),
    )
