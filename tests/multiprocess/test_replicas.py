"""Replicas stay bit-identical. Only optimised code fuses, which can round differently."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from tests.oracle import assert_close, normal, on_each, train, train_plainly

pytestmark = [pytest.mark.everywhere, pytest.mark.several]


def assert_identical(tree):
    assert "optimization_level" not in os.environ["XLA_FLAGS"]
    for x in jax.tree.leaves(tree):
        own = [shard.data.tobytes() for shard in x.addressable_shards]
        copies = [copy for theirs in dpjax.host.all_gather_object(own) for copy in theirs]
        assert len(copies) > 1 and len(set(copies)) == 1


def losses(params, batch):
    # XLA would fuse the product with 0.3 into whatever adds up the gradient.
    return jnp.tanh((batch["x"] + params["table"][batch["ids"]]) @ (params["w"] * 0.3)) ** 2


PARAMS = {"w": normal(0, 1024, 512) / 32, "table": normal(1, 200, 1024)}
BATCHES = [{"x": normal(i, 7, 1024), "ids": np.arange(7) % 3 + i} for i in (1, 2)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bucket_bytes": 1 << 20, "accumulate": 2},
        {"sparse": ["table"]},
        {"shard_optimizer": True},
        {"compression": "bf16"},
        {"compression": "fp16"},
        {"compression": dpjax.PowerSGD(2)},
    ],
    ids=str,
)
def test_after_steps(options):
    sgd = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(9.0))
    state, _ = train(losses, sgd, PARAMS, BATCHES, **options)
    assert_identical(state.params)
    if "compression" not in options:
        expected, _ = train_plainly(lambda p, b: losses(p, b).mean(), sgd, PARAMS, BATCHES)
        assert_close(state.params, expected)


@pytest.mark.parametrize("compression", [None, "bf16", "fp16", dpjax.PowerSGD(2)], ids=str)
def test_in_moments_that_keep_every_bit_of_the_gradient(compression):
    state, _ = train(losses, optax.adam(1e-3), PARAMS, BATCHES[:1], compression=compression)
    assert_identical(state.opt_state)


@pytest.mark.parametrize(("wire", "tolerance"), [("bf16", 2e-2), ("fp16", 3e-3)])
def test_after_rounding_to_16_bits(wire, tolerance):
    x = normal(0, 7, 1 << 16)
    state, _ = train(lambda w, x: x @ w, optax.sgd(1.0), 0 * x[0], [x], compression=wire)
    assert tolerance / 100 < abs(state.params + x.mean(0)).max() < tolerance
    assert_identical(state.params)


def test_after_a_sparse_all_reduce_with_duplicates():
    def total(ids, values):
        return dpjax.sparse_all_reduce(dpjax.SparseRows(ids, 0.3 * values, 9000), "data").values

    mesh = dpjax.init().mesh
    ids = np.random.default_rng(0).integers(20, size=(mesh.size, 500))
    own = [x.tobytes() for x in on_each(total, mesh, ids, normal(0, mesh.size, 500, 64))]
    assert len({copy for theirs in dpjax.host.all_gather_object(own) for copy in theirs}) == 1


def test_shapes_alone_need_no_other_process():
    init, _ = dpjax.make_train_step(losses, optax.sgd(1.0), compression=dpjax.PowerSGD(2))
    if dpjax.init().is_main:
        assert jax.eval_shape(init, PARAMS).params["w"].shape == (1024, 512)
    dpjax.host.barrier()


def test_the_groups_of_hybrid_sharding():
    if dpjax.init().device_count != 4:
        pytest.skip("it needs two groups of two")
    sgd = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(9.0))
    for x in jax.tree.leaves(train(losses, sgd, PARAMS, BATCHES, shard_params=2)[0].params):
        own = [(str(shard.index), shard.data.tobytes()) for shard in x.addressable_shards]
        assert len({copy for theirs in dpjax.host.all_gather_object(own) for copy in theirs}) == 2
