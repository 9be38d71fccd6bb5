import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import dpjax
from dpjax.testing import assert_matches_single_device
from tests.oracle import mesh_of, mlp_batch, mlp_errors, mlp_loss, mlp_params
from tests.step.test_models import Net, images, linen_loss

pytestmark = pytest.mark.everywhere
ADAM = optax.adam(0.1)


def check(loss_fn, optimizer=ADAM, params=None, **options):
    batch = jax.tree.map(lambda x: x[dpjax.init().rank :: dpjax.init().size], mlp_batch(0, 16))
    assert_matches_single_device(loss_fn, optimizer, params or mlp_params(), batch, **options)


def check_norm(norm, masked, **options):
    batch = images(16)[0]
    stats = Net(norm).init(jax.random.key(0), batch["x"])
    loss_fn, params = linen_loss(Net(norm), masked), stats.pop("params")
    even = jax.tree.map(lambda x: x[dpjax.init().rank :: dpjax.init().size], batch)
    assert_matches_single_device(loss_fn, ADAM, params, even, model_state=stats, **options)


@pytest.mark.slow
def test_right_losses_pass():
    check(mlp_loss, accumulate=3)
    check(lambda p, b: dpjax.Output(mlp_errors(p, b).sum(), metrics={"most": b["y"].max()}))
    check(lambda p, b: mlp_errors(p, b).std())
    check_norm(dpjax.linen.BatchNorm, masked=True)


@pytest.mark.slow
def test_a_psum_in_the_loss_is_caught_even_under_adam():
    with pytest.raises(AssertionError, match=r"(?s)grads\['w1'\].*psum"):
        check(lambda p, b, ctx: jax.lax.psum(mlp_errors(p, b), ctx.axis))


@pytest.mark.slow
def test_a_summed_loss_is_caught():
    with pytest.raises(AssertionError, match="(?s)loss: .*global_batch=False"):
        check(lambda p, b: mlp_errors(p, b).sum(), global_batch=False)


def test_a_metric_that_is_no_mean_is_caught():
    with pytest.raises(AssertionError, match=r"(?s)metrics\['most'\].*global_batch=False"):
        check(
            lambda p, b: dpjax.Output(mlp_errors(p, b), metrics={"most": b["y"].max()}),
            global_batch=False,
        )


@pytest.mark.slow
def test_unsynchronised_batch_norm_is_caught():
    with pytest.raises(AssertionError, match=r"(?s)\['BatchNorm_0'\].*unsynchronised BatchNorm"):
        check_norm(nn.BatchNorm, masked=False, global_batch=False)


def test_drifted_replicas_are_caught():
    mesh = mesh_of(8)
    copies = [jax.device_put(np.full(8, d.id, np.float32), d) for d in mesh.local_devices]
    b1 = jax.make_array_from_single_device_arrays((8,), jax.NamedSharding(mesh, jax.P()), copies)
    with pytest.raises(AssertionError, match=r"drifted apart before the step:\s+params\['b1'\]"):
        check(mlp_loss, params=mlp_params() | {"b1": b1})
    by_device = optax.stateless_with_tree_map(lambda g, _: g * jax.lax.axis_index("data"))
    with pytest.raises(AssertionError, match="drifted apart in the step"):
        check(mlp_loss, by_device)


def test_a_psum_in_the_optimizer_is_caught():
    with pytest.raises(AssertionError, match="inside the optimizer"):
        check(mlp_loss, optax.stateless(lambda g, _: jax.lax.psum(g, "data")))


def test_products_in_tf32_pass():
    def rounded(x):
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)

    precisions = set()

    def loss_fn(p, b):
        precisions.add(jax.config.jax_default_matmul_precision)
        return (rounded(jax.nn.tanh(rounded(b["x"] @ p["w1"])) @ p["w2"]) - b["y"])[:, :3] ** 2

    with jax.default_matmul_precision("tensorfloat32"):
        check(loss_fn)
    assert precisions == {"highest"}


@pytest.mark.slow
def test_dropout_is_checked_too():
    def loss_fn(p, b, ctx):
        return mlp_errors(p, b) * jax.random.uniform(ctx.key, b["y"].shape)

    check(loss_fn)
    with pytest.raises(AssertionError, match="draws its own random numbers"):
        check(loss_fn, global_batch=False)
