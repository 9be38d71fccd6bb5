import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpjax
from dpjax._core.topology import link_of
from tests.oracle import assert_close, by_hand, mesh_of, mine, normal, train, train_plainly

everywhere = pytest.mark.everywhere
SGD = optax.sgd(1.0)


def mean_rows(rows, mesh=None, **options):
    """The mean of each leaf's rows, as the gradient of a linear loss."""

    def loss_fn(params, rows):
        return sum((p * x).reshape(len(x), -1).sum(1) for p, x in zip(params, rows, strict=True))

    params = [np.zeros(x.shape[1:], x.dtype) for x in rows]
    state, _ = train(loss_fn, SGD, params, [rows], mesh=mesh or mesh_of(4), **options)
    return [-np.asarray(x) for x in state.params]


@everywhere
@pytest.mark.parametrize(("wire", "bits"), [("bf16", 8), ("fp16", 11)])
def test_leaves_of_any_magnitude_keep_the_wires_precision(wire, bits):
    scales = [1e-30, 2.0**-24, 1.0, 32768.0, 1e30]
    rows = [(2 + np.tanh(normal(i, 8, 37))) * np.float32(s) for i, s in enumerate(scales)]
    for got, x in zip(mean_rows(rows, compression=wire), rows, strict=True):
        error = abs(got / x.mean(0) - 1).max()
        assert 2.0 ** -(bits + 3) < error < 2.0 ** -(bits - 1)


@pytest.mark.parametrize("wire", ["bf16", "fp16"])
def test_only_gradients_are_rounded_and_they_are_sent_narrow(wire):
    init, step = dpjax.make_train_step(lambda w, x: (w * x).sum(1), SGD, compression=wire)
    state, x = init(np.ones(800)), normal(0, 8, 800)
    compiled = str(step.explain(state, x)).split("compiled collective")[1]
    assert compiled.count("1,600") == 2 and "3,200" not in compiled
    assert_close(step(state, x)[1]["loss"], x.sum(1).mean())


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["bf16", "fp16", dpjax.PowerSGD(1)])
@pytest.mark.parametrize("bad", [np.inf, pytest.param(np.nan, marks=pytest.mark.thorough)])
def test_a_gradient_that_is_not_finite_is_skipped_and_forgotten(compression, bad):
    @jax.custom_jvp
    def zero(w, x):  # With the gradient x.
        return jnp.zeros(len(x))

    zero.defjvp(lambda p, t: (zero(*p), (t[0] * p[1]).sum((1, 2))))
    init, step = dpjax.make_train_step(zero, SGD, compression=compression, skip_nonfinite=True)
    rows = np.ones((8, 9, 9), np.float32)
    rows[5, 2, 3] = bad
    state, metrics = step(init(np.zeros((9, 9))), rows)
    assert metrics["skipped"]
    assert_close(step(state, np.ones_like(rows))[0].params, -np.ones((9, 9)))


@pytest.mark.parametrize("chain", [32, 4, 2])
@pytest.mark.parametrize("options", [{"compression": "fp16"}, {"shard_optimizer": True}, None])
def test_the_gpus_algorithms_give_the_sum(monkeypatch, chain, options):
    options = options or {"compression": "bf16", "shard_optimizer": True, "bucket_bytes": 200}
    monkeypatch.setattr("dpjax._runtime.mesh.link_of", lambda _, n, __: link_of("gpu", n, 2))
    for module in ("all_reduce", "reduce_scatter"):
        monkeypatch.setattr(f"dpjax._reducers.{module}.longest_chain", lambda _: chain)
    rows = [np.round(4 * normal(i, 8, *shape)) for i, shape in enumerate([(3, 16), (21,), (2,)])]
    assert_close(mean_rows(rows, mesh_of(8), **options), [x.mean(0) for x in rows], 0)


def power_sgd(grads, basis):
    """The paper's algorithm on one device: what it applies in each step."""
    error = 0
    for grad in grads:
        left = np.linalg.qr((grad + error) @ basis)[0]
        basis = (grad + error).T @ left
        error = grad + error - left @ basis.T
        yield left @ basis.T


def linear(w, x):
    return (w * x).sum((1, 2))


@everywhere
@pytest.mark.parametrize(("devices", "rank"), [(1, 2), (4, 2), (3, 9)])
def test_powersgd_is_the_same_on_any_number_of_devices(devices, rank):
    options = {"mesh": mesh_of(devices), "compression": dpjax.PowerSGD(rank)}
    init, step = dpjax.make_train_step(linear, SGD, **options)
    state, batches = init(np.zeros((50, 40))), [normal(i, 9 - i, 50, 40) for i in range(3)]
    basis = np.array(state.compression.shared)
    for batch in batches:
        state, _ = step(state, mine(batch))
    expected = -sum(power_sgd([batch.mean(0) for batch in batches], basis))
    assert_close(state.params, expected, 3e-3)
    assert abs(expected + sum(batch.mean(0) for batch in batches)).max() > 0.5


def test_powersgd_recovers_from_zero_gradients_and_empty_batches():
    init, step = dpjax.make_train_step(linear, SGD, mesh=mesh_of(2), compression=dpjax.PowerSGD(1))
    state, rows = init(np.zeros((9, 9))), np.zeros((3, 2, 9, 9), np.float32)
    rows[1, :, 3, :2] = rows[2, :, 7, 5:] = 1
    for batch in (rows[0], by_hand(rows[1], [0, 0], mesh_of(2)), rows[1], rows[2]):
        state, _ = step(state, batch)
    assert_close(state.params, -rows.mean(1).sum(0))


@given(st.lists(st.integers(1, 12), min_size=1, max_size=4))
@pytest.mark.slow
def test_powersgd_sends_a_constant_of_any_shape_whole(shape):
    rows = [
        np.ones((4, *shape), np.float32) * np.float32([1, 2, 3, 6]).reshape(4, *[1] * len(shape))
    ]
    assert_close(mean_rows(rows, compression=dpjax.PowerSGD(1)), [np.full(shape, 3.0)])


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("devices", [4, 3, 8])
def test_powersgd_resumes_from_a_checkpoint(tmp_path, devices):
    checkpoints = dpjax.Checkpoints(dpjax.host.broadcast_object(tmp_path))
    (init, step), (other_init, other_step) = (
        dpjax.make_train_step(linear, SGD, mesh=mesh_of(n), compression=dpjax.PowerSGD(2))
        for n in (4, devices)
    )
    first, second = (mine(normal(i, 8, 20, 12)) for i in range(2))
    state, _ = step(init(np.zeros((20, 12))), first)
    checkpoints.save(state)
    resumed = checkpoints.restore(other_init(np.ones((20, 12))))
    checkpoints.save(resumed)  # As on a SIGTERM before the first step.
    resumed, _ = other_step(resumed, second)
    assert_close(resumed.params, step(state, second)[0].params, 0 if devices == 4 else 1e-5)


@pytest.mark.slow
def test_powersgd_starts_from_an_uncompressed_checkpoint(tmp_path):
    w, rows = normal(0, 9, 9), np.ones((8, 9, 9), np.float32)
    init, step = dpjax.make_train_step(linear, SGD)
    dpjax.Checkpoints(tmp_path).save(step(init(w), rows)[0])
    other_init, other = dpjax.make_train_step(linear, SGD, compression=dpjax.PowerSGD(1))
    state, _ = other(dpjax.Checkpoints(tmp_path).restore(other_init(0 * w)), rows)
    dpjax.Checkpoints(tmp_path).save(state)
    with pytest.raises(ValueError, match="compression/error.*absent here"):
        dpjax.Checkpoints(tmp_path).restore(init(w))
    with pytest.raises(ValueError, match="not for this compression"):
        other(init(w), rows)
    state, _ = step(dataclasses.replace(state, compression=None), rows)
    assert_close(
        state.params, train_plainly(lambda w, x: linear(w, x).mean(), SGD, w, [rows] * 3)[0]
    )


def test_value_and_grad_compresses_without_state():
    x = normal(0, 8, 9, 9)
    _, grad = dpjax.value_and_grad(linear, compression="bf16")(np.zeros((9, 9)), x)
    assert 1e-5 < abs(grad - x.mean(0)).max() < 1e-2
    with pytest.raises(ValueError, match="keeps state"):
        dpjax.value_and_grad(linear, compression=dpjax.PowerSGD(1))


@pytest.mark.parametrize("compression", ["fp8", "none", jnp.bfloat16, dpjax.PowerSGD, [], False])
def test_other_compressions_are_refused(compression):
    with pytest.raises(ValueError, match='Pass None, "bf16"'):
        dpjax.make_train_step(linear, SGD, compression=compression)


@pytest.mark.parametrize("rank", [0, 1.5, "4"])
def test_a_rank_is_a_count(rank):
    with pytest.raises(ValueError, match="rank="):
        dpjax.PowerSGD(rank)


@pytest.mark.parametrize("compression", ["fp16", dpjax.PowerSGD(1)], ids=str)
def test_a_table_that_is_sent_whole_is_not_compressed(compression):
    batch = {"ids": np.arange(16) % 12, "x": normal(0, 16, 12)}
    options = {"sparse": ["table"], "compression": compression}
    params = {"table": np.zeros((12, 12), np.float32)}

    def losses(params, batch):
        return params["table"][batch["ids"]] * batch["x"] * 192

    expected, _ = train_plainly(lambda p, b: losses(p, b).mean(), SGD, params, [batch])
    assert_close(train(losses, SGD, params, [batch], **options)[0].params, expected)
