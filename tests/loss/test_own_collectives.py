"""Losses that were written for several devices keep their meaning, and never count padding."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import dpjax
from tests.loss.test_global_batch import gradient
from tests.oracle import assert_close, mesh_of, mine, normal

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.interpreters]
everywhere = pytest.mark.everywhere


def info_nce(w, x):
    scores = jnp.tanh(x @ w) @ x.T
    return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(len(x)))


def gathered_info_nce(w, x, ctx):
    everyone = dpjax.all_gather_ragged(x, ctx.mask.sum(), ctx.axis)
    scores = jnp.tanh(x @ w) @ everyone.values.T
    scores = jnp.where(jnp.arange(scores.shape[1]) < everyone.total, scores, -1e9)
    labels = everyone.offsets[lax.axis_index(ctx.axis)] + jnp.arange(len(x))
    return optax.softmax_cross_entropy_with_integer_labels(scores, labels)


def normalised(w, x, ctx=None):
    h = x @ w
    mean = (
        lax.psum(ctx.mask @ h, ctx.axis) / lax.psum(ctx.mask.sum(), ctx.axis) if ctx else h.mean(0)
    )
    return jnp.sin(h - mean) ** 2


def centred(loss):
    return lambda w, x, *ctx: loss(w, x - x.mean(0), *ctx)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("end", [lambda x: x, jnp.mean, lambda x: jnp.sqrt(x.sum())])
@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (gathered_info_nce, info_nce),
        (normalised,) * 2,
        (centred(gathered_info_nce), centred(info_nce)),
    ],
)
def test_masked_collectives_with_any_ending(ours, plain, end):
    w, x = normal(0, 3, 3), normal(1, 13, 3)
    result = gradient(lambda w, x, ctx: end(ours(w, x, ctx)), w, x)
    assert_close(result, jax.value_and_grad(lambda w: end(plain(w, x)).mean())(w))


@pytest.mark.parametrize("rows", [16, 13])
def test_a_sum_that_goes_into_a_collective_stays_one_devices(rows):
    def loss_fn(w, x, ctx):
        total, count = dpjax.all_reduce(((w * x * ctx.mask).sum(), ctx.mask.sum()), ctx.axis)
        return total / count

    x = normal(0, rows)
    assert_close(gradient(loss_fn, 1.0, x), (x.mean(), x.mean()))
    assert_close(
        gradient(lambda w, x: lax.pmean((w * x).mean(), "data"), 1.0, x[:8])[1], x[:8].mean()
    )


def test_a_mean_scaled_by_hand_is_refused_unless_it_is_asked_for():
    def loss_fn(w, x, ctx):
        return (w * x).sum() / lax.psum(ctx.mask.sum(), ctx.axis) * lax.axis_size(ctx.axis)

    x = normal(0, 8)
    with pytest.raises(ValueError, match="own collectives.*global_batch=False"):
        gradient(loss_fn, 1.0, x)
    assert_close(gradient(loss_fn, 1.0, x, global_batch=False)[1], x.mean())
    with pytest.raises(ValueError, match="This batch is padded"):
        gradient(loss_fn, 1.0, x[:7], global_batch=False)


@pytest.mark.parametrize(
    "mean",
    [
        lambda x: lax.psum(x.sum(), "data") / lax.psum(len(x), "data"),
        lambda x: lax.pmean(x.sum(), "data") / len(x),
    ],
)
@pytest.mark.parametrize("end", [lambda x, mean: ((x - mean) ** 2).mean(), lambda _, mean: mean])
def test_a_count_beside_a_collective_is_one_devices(end, mean):
    def loss_fn(w, x):
        return end(w * x, mean(w * x))

    x = np.arange(16.0)
    expected = jax.value_and_grad(lambda w: end(w * x, (w * x).mean()))(1.0)
    assert_close(gradient(loss_fn, 1.0, x), expected)
    with pytest.raises(ValueError, match="this batch is padded"):
        gradient(loss_fn, 1.0, x[:13])
    with pytest.raises(ValueError, match="accumulate=2.*global_batch=False"):
        gradient(loss_fn, 1.0, x, accumulate=2)


def test_a_psum_of_the_count_alone_is_a_collective_too():
    def loss_fn(w, x, ctx):
        return dpjax.Output(w * x, model_state=ctx.model_state + lax.psum(len(x), ctx.axis))

    assert dpjax.value_and_grad(loss_fn)(1.0, np.ones(16), model_state=0)[0].model_state == 16
    with pytest.raises(ValueError, match="this batch is padded"):
        dpjax.value_and_grad(loss_fn)(1.0, np.ones(13), model_state=0)
    with pytest.raises(ValueError, match="own collectives"):
        gradient(lambda w, x: (w * x).sum() / lax.psum(len(x), "data"), 1.0, np.ones(16))


def through_a_ref(x, ctx):
    ref = jax.new_ref(jnp.zeros(()))
    ref[...] = x.sum()
    return lax.psum(ref[...], ctx.axis) + ctx.mask.sum()


def under_remat(x, ctx):
    return jax.checkpoint(lambda x, mask: lax.psum(x.sum(), "data") * mask)(x, ctx.mask)


def in_a_while_loop(x, ctx):
    def body(carry):
        return carry[0] + 1, lax.psum(x.sum(), "data") * ctx.mask

    return lax.while_loop(lambda carry: carry[0] < 1, body, (0, x))[1]


UNMASKED = {
    "psum_scatter": lambda x, ctx: lax.psum_scatter(x, ctx.axis, tiled=True).sum() * ctx.mask,
    "all_to_all": lambda x, ctx: lax.all_to_all(x, ctx.axis, 0, 0, tiled=True),
    "ppermute": lambda x, ctx: lax.ppermute(x, ctx.axis, [(0, 1), (1, 0)]),
    "packed": lambda x, ctx: jnp.divide(
        *dpjax.all_reduce((x.sum(), ctx.mask.sum(dtype=float)), "data")
    ),
    "divided": lambda x, ctx: lax.psum(x.sum() / ctx.mask.sum(), ctx.axis),
    "remat": under_remat,
    "while": in_a_while_loop,
}


@pytest.mark.parametrize("name", UNMASKED)
def test_an_unmasked_collective_refuses_padding(name):
    def loss_fn(w, x, ctx):
        return w * x * UNMASKED[name](x, ctx)

    fn = dpjax.value_and_grad(loss_fn, mesh=mesh_of(2))
    fn(1.0, normal(0, 8))
    with pytest.raises(ValueError, match="without ctx.mask"):
        fn(1.0, normal(0, 7))


@pytest.mark.parametrize("global_batch", [True, False])
def test_an_unmasked_sum_is_followed_through_a_ref(global_batch):
    """By `evaluate`, since jax 0.10 cannot differentiate around such a ref."""

    def fn(_, x, ctx):
        return x * through_a_ref(x, ctx)

    with pytest.raises(ValueError, match="jax.Ref" if global_batch else "without ctx.mask"):
        dpjax.evaluate(fn, None, [normal(0, 7)], global_batch=global_batch)


@pytest.mark.skipif("jax_remat3" not in jax.config.values, reason="this JAX has one remat only")
@pytest.mark.parametrize("global_batch", [True, False])
def test_the_new_remat_is_read_too(global_batch):
    x = normal(0, 7)
    before = jax.config.values["jax_remat3"]
    jax.config.update("jax_remat3", True)
    try:
        with pytest.raises(ValueError, match="without ctx.mask"):
            gradient(lambda w, x, ctx: w * under_remat(x, ctx), 1.0, x, global_batch=global_batch)
        norm = jax.checkpoint(lambda w, x: jnp.sqrt(((w * x) ** 2).sum()))
        assert_close(gradient(norm, 1.0, x)[1], np.linalg.norm(x))
    finally:
        jax.config.update("jax_remat3", before)


def test_a_psum_of_plain_sums_is_accumulated_in_stages():
    args = normal(0, 3, 3), normal(1, 13, 3)
    expected = jax.value_and_grad(lambda *args: normalised(*args).mean())(*args)
    assert_close(gradient(lambda w, x, ctx: normalised(w, x, ctx), *args, accumulate=2), expected)


def test_other_collectives_that_would_see_a_micro_batch_are_refused():
    args = gathered_info_nce, normal(0, 3, 3), normal(1, 16, 3)
    gradient(*args, accumulate=2, global_batch=False)
    with pytest.raises(ValueError, match="accumulate=2.*global_batch=False"):
        gradient(*args, accumulate=2)


@everywhere
def test_a_psum_of_sums_over_rows_covers_all_micro_batches():
    def loss_fn(w, x, ctx):
        count = lax.psum(ctx.mask.sum(), ctx.axis)
        loss = lax.psum((w * x * ctx.mask).sum(), ctx.axis) / count
        return dpjax.Output(loss, model_state=ctx.model_state + count)

    fn, x = dpjax.value_and_grad(loss_fn, mesh=mesh_of(3), accumulate=4), normal(0, 29)
    output, grad = fn(1.0, mine(x), model_state=2)
    assert_close((output.loss, grad, output.model_state), (x.mean(), x.mean(), 31))


@pytest.mark.slow
def test_what_tracing_found_belongs_to_the_parameters_that_it_was_traced_with():
    def loss_fn(params, x):
        return params["rows"] * x if "rows" in params else (params["mean"] * x).mean()

    x = np.float32([1, 2, 6])
    fn = dpjax.value_and_grad(loss_fn, mesh=mesh_of(2), global_batch=False)
    for _ in range(2):
        assert_close(fn({"rows": 1.0}, x)[1], {"rows": 3})
        with pytest.raises(ValueError, match="one loss per row"):
            fn({"mean": 1.0}, x)
    init, step = dpjax.make_train_step(loss_fn, optax.sgd(1))
    for name in ("rows", "mean", "rows"):
        assert f"grads['{name}']" in str(step.explain(init({name: 1.0}), x))
        assert_close(step(init({name: 1.0}), x)[0].params, {name: -2})
