import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpjax
from dpjax._collectives.buckets import plan_buckets
from dpjax._collectives.cost_model import bucket_limits
from dpjax._core.topology import link_of
from tests.oracle import assert_close, mesh_of, normal, on_each

everywhere = pytest.mark.everywhere


def reduce(tree, op="sum", check_vma=False, **options):
    def fn(tree):
        return dpjax.all_reduce(tree, "data", op, **options)

    return on_each(fn, mesh_of(4), tree, check_vma=check_vma)


@everywhere
@pytest.mark.parametrize("check_vma", [False, True])
@pytest.mark.parametrize("op", ["sum", "mean", "min", "max", "prod"])
def test_mixed_trees(op, check_vma):
    tree = {
        "matrix": normal(0, 4, 3, 5),
        "scalar": normal(1, 4),
        "empty": np.zeros((4, 0, 2), np.float16),
        "none": None,
        "half": np.arange(8).reshape(4, 2).astype(jnp.bfloat16),
        "count": np.uint32([[4], [8], [12], [4]]),
        "signed": np.int8([-4, 4, 1, 3]),
    }
    if op not in ("min", "max"):
        tree["complex"] = normal(2, 4, 2) + np.complex64(1j) * normal(3, 4, 2)
    if op != "mean":
        tree["flags"] = np.array([[1, 0, 1], [1, 0, 0], [1, 0, 0], [1, 0, 1]], bool)
    expected = jax.tree.map(lambda x: getattr(np, op)(x, axis=0).astype(x.dtype), tree)
    for result in reduce(tree, op, check_vma, bucket_bytes=64):
        assert_close(result, expected)
        assert jax.tree.map(lambda x: x.dtype, result) == jax.tree.map(lambda x: x.dtype, tree)


@pytest.mark.parametrize("op", ["sum", "mean", "min", "max", "prod"])
def test_check_vma_knows_that_results_are_replicated(op):
    def fn(x):
        return dpjax.all_reduce([x, 2.0, x[:0]], "data", op)

    x = np.float32([1, 2, 3, 4])
    out = jax.shard_map(fn, mesh=mesh_of(4), in_specs=jax.P("data"), out_specs=jax.P())(x)
    assert_close(out, [getattr(np, op)(x)[None], getattr(np, op)([2.0] * 4), x[:0]])


@everywhere
@pytest.mark.parametrize("value", [32768, 2**-24])
def test_half_precision_mean_keeps_its_range(value):
    assert reduce(np.full(4, value, np.float16), "mean")[0] == value


def test_bfloat16_counts_past_256():
    total = jax.vmap(lambda x: dpjax.all_reduce(x, "i"), axis_name="i")(jnp.ones(512, jnp.bfloat16))
    assert total[0] == 512
    assert reduce(np.array([256, 1, 1, 2], jnp.bfloat16))[0] == 260


@everywhere
def test_integer_mean_rounds_down_without_overflow():
    x = np.int32([[2**31 - 1, -1], [2**31 - 1, 0], [2**31 - 1, 0], [2**31 - 3, 0]])
    assert reduce(x, "mean")[0].tolist() == [2**31 - 2, -1]


@everywhere
@pytest.mark.parametrize("op", ["min", "max"])
def test_nan_on_any_device_reaches_min_and_max(op):
    x = np.where(np.eye(4, 5), np.nan, normal(0, 4, 5)).astype(np.float32)
    for result in reduce(x, op):
        np.testing.assert_array_equal(result, getattr(np, op)(x, axis=0))


def test_pmap_and_several_axes():
    x = normal(0, 8, 3)
    assert_close(jax.pmap(lambda x: dpjax.all_reduce([x, x], "i"), "i")(x)[1][5], x.sum(0))
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b"))
    specs = {"mesh": mesh, "in_specs": jax.P(("a", "b")), "out_specs": jax.P()}
    mean = jax.shard_map(lambda x: dpjax.all_reduce(x, ("a", "b"), "mean"), **specs)(x)
    assert_close(mean[0], x.mean(0))


def test_a_large_leaf_is_not_copied():
    def fn(x):
        return dpjax.all_reduce([x, x[0], x[1]], "i", bucket_bytes=1024)

    eqns = jax.make_jaxpr(fn, axis_env=[("i", 2)])(jnp.ones((64, 8))).eqns
    assert sorted(e.invars[0].aval.shape for e in eqns if e.primitive.name == "psum") == [
        (16,),
        (64, 8),
    ]


leaves = st.builds(
    jax.ShapeDtypeStruct,
    st.lists(st.integers(0, 9), max_size=3),
    st.sampled_from([np.float32, np.int32, jnp.bfloat16, np.complex64]),
)


@given(st.lists(leaves, max_size=30), st.integers(1, 2000))
def test_the_plan_holds_each_leaf_once(leaves, limit):
    plan = plan_buckets(dict(enumerate(leaves)), bucket_limits(limit, link_of("cpu", 2), 0))
    assert sorted(i for b in plan for i in b.leaves) == [i for i, x in enumerate(leaves) if x.size]
    for bucket in plan:
        assert bucket.nbytes == sum(leaves[i].size for i in bucket.leaves) * bucket.dtype.itemsize
        assert bucket.nbytes <= limit or len(bucket.leaves) == 1
        assert all(jnp.can_cast(leaves[i].dtype, bucket.dtype) for i in bucket.leaves)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=6), st.integers(1, 300))
def test_any_bucket_size_gives_the_sum(sizes, limit):
    tree = [normal(i, 4, size) for i, size in enumerate(sizes)]
    assert_close(reduce(tree, bucket_bytes=limit)[3], [x.sum(0) for x in tree])


@pytest.mark.parametrize(
    ("leaf", "options", "message"),
    [
        (1.0, {"op": "avg"}, "op='avg'"),
        (1.0, {"bucket_bytes": 0}, "bucket_bytes=0"),
        (1j, {"op": "max"}, r"tree\['a'\] is complex64"),
        (True, {"op": "mean"}, r"tree\['a'\] is bool"),
        (np.int64(2**40 + 5), {}, r"tree\['a'\].*1099511627781"),
    ],
)
def test_bad_input(leaf, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.make_jaxpr(lambda: dpjax.all_reduce({"a": leaf}, "i", **options), axis_env=[("i", 2)])()
