import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpjax
from dpjax._collectives import ragged
from tests.failing import raises_when_run
from tests.jobs import ROOT, succeed
from tests.oracle import Compilations, assert_close, mesh_of, mine, normal, on_each

everywhere = pytest.mark.everywhere
ROWS, WIDTH = 600, 256  # Large enough for three sizes of chunk.


def packed(x, counts, capacity):
    rows = np.concatenate([own[:n] for own, n in zip(x, counts, strict=True)])
    return np.concatenate([rows, np.zeros((capacity - len(rows), *x.shape[2:]), x.dtype)])


def with_nan(x, counts):
    return np.where((np.arange(x.shape[1]) < np.array(counts)[:, None])[..., None], x, np.nan)


@everywhere
@pytest.mark.parametrize("check_vma", [False, True])
@pytest.mark.parametrize(
    ("rows", "method"), [(5, "auto"), (ROWS, "auto"), (ROWS, "padded"), (5, "sum")]
)
def test_pytrees_of_every_dtype(rows, method, check_vma):
    counts = np.array([rows, 0, 2, rows // 2])
    tree = {
        "x": with_nan(normal(0, 4, rows, WIDTH), counts),
        "id": np.arange(4 * rows, dtype=np.int32).reshape(4, rows) - 7,
        "half": normal(1, 4, rows, 2, 3).astype(jnp.bfloat16),
        "flag": normal(2, 4, rows) > 0,
        "complex": normal(3, 4, rows) * np.complex64(1 + 2j),
    }
    gather = functools.partial(dpjax.all_gather_ragged, axis="data", method=method)
    for out in on_each(gather, mesh_of(4), tree, counts, check_vma=check_vma):
        assert_close(out.values, jax.tree.map(lambda x: packed(x, counts, 4 * rows), tree), 0)
        assert all(out.values[name].dtype == tree[name].dtype for name in tree)
        assert_close(out[1:], (counts, np.cumsum(counts) - counts, counts.sum()), 0)


def gather_and_pull_back(x, count, cotangent):
    values, pull = jax.vjp(lambda x: dpjax.all_gather_ragged(x, count, "i").values, x)
    return values, pull(cotangent)[0]


@functools.cache
def compiled(devices, most_sources):
    args = np.zeros((devices, ROWS, WIDTH), np.float32), np.zeros(devices, np.int32)
    cotangents = normal(1, devices, devices * ROWS, WIDTH)
    fn = jax.pmap(lambda *args: gather_and_pull_back(*args), "i")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ragged, "_MOST_SOURCES", most_sources)
        fn(*args, cotangents)
    return fn, cotangents


@pytest.mark.parametrize(("devices", "most_sources"), [(1, 8), (3, 8), (5, 8), (5, 4)])
@given(st.lists(st.integers(0, ROWS) | st.sampled_from([0, ROWS]), min_size=5, max_size=5))
def test_any_counts_without_recompiling(devices, most_sources, counts):
    counts = np.int32(counts[:devices])
    fn, cotangents = compiled(devices, most_sources)
    x = with_nan(normal(0, devices, ROWS, WIDTH), counts)
    with Compilations() as compilations:
        values, grads = map(np.asarray, fn(x, counts, cotangents))
    assert compilations.count == 0
    assert (values == packed(x, counts, devices * ROWS)).all()
    expected = np.zeros_like(x)
    for device, part in enumerate(np.split(cotangents.sum(0), np.cumsum(counts))[:-1]):
        expected[device, : len(part)] = part
    assert_close(grads, expected)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("rows", [2, 11])
def test_the_gradient_is_that_of_the_global_objective(rows):
    def loss_fn(w, x, ctx):
        total = dpjax.all_gather_ragged(w * x, ctx.mask.sum(), ctx.axis).values.sum()
        return jnp.full(len(x), total**2)

    x = np.arange(1.0, rows + 1)
    _, grad = dpjax.value_and_grad(loss_fn, mesh=mesh_of(2))(1.0, mine(x))
    assert_close(grad / (18 if rows == 2 else 2 * 66**2), 1.0)


@everywhere
@pytest.mark.parametrize(("rows", "method"), [(3, "auto"), (ROWS, "auto"), (ROWS, "sum")])
def test_gradients_under_check_vma(rows, method):
    x, counts = normal(0, 4, rows, WIDTH), np.array([1, 0, 3, 2])

    def grad(x, count):
        def loss(x):
            values = dpjax.all_gather_ragged(
                {"x": x, "n": x.astype(int)}, count, "data", method=method
            ).values
            return jax.lax.pmean((values["x"] ** 2).sum(), "data")

        return jax.lax.all_gather(jax.grad(loss)(x), "data")

    result = on_each(grad, mesh_of(4), with_nan(x, counts), counts, check_vma=True)[0]
    assert_close(result, 2 * np.nan_to_num(with_nan(x, counts)))


@everywhere
def test_capacity_sets_the_length():
    x, counts = normal(0, 4, ROWS, WIDTH), np.array([500, 3, 0, 9])
    gather = functools.partial(dpjax.all_gather_ragged, axis="data", capacity=512)
    assert_close(on_each(gather, mesh_of(4), x, counts)[0].values, packed(x, counts, 512), 0)


@pytest.mark.slow
def test_memory_follows_capacity():
    def temporary(rows):
        fn = jax.pmap(lambda x, n: dpjax.all_gather_ragged(x, n, "i", capacity=1000).values, "i")
        args = jax.ShapeDtypeStruct((4, rows, 64), np.float32), np.zeros(4, np.int32)
        return fn.lower(*args).compile().memory_analysis().temp_size_in_bytes

    assert temporary(10**6) == temporary(10**4) < 10 * 1000 * 64 * 4


def test_overflow_is_an_error():
    gather = jax.pmap(lambda x, n: dpjax.all_gather_ragged(x, n, "i", capacity=3).values, "i")
    with raises_when_run("got 4 rows, more than capacity=3"):
        np.asarray(gather(np.ones((2, 2)), np.array([2, 2])))


@pytest.mark.parametrize(
    ("x", "count", "options", "message"),
    [
        ({"a": np.ones(2), "b": np.ones(3)}, 1, {}, r"x\['b'\]: \(3,\)"),
        (np.ones(2), 3, {}, "count=3, but x has 2 rows"),
        (np.ones(2), 1.0, {}, "Pass one integer"),
        (np.ones(2), np.ones(2, bool), {}, r"mask\.sum\(\)"),
        (np.ones(2), 1, {"capacity": -1}, "capacity=-1"),
        (np.ones(2), 1, {"method": "fast"}, "method='fast'"),
    ],
)
def test_bad_input(x, count, options, message):
    gather = functools.partial(dpjax.all_gather_ragged, x, count, "i", **options)
    with pytest.raises((TypeError, ValueError), match=message):
        jax.make_jaxpr(gather, axis_env=[("i", 2)])()


@pytest.mark.drill
def test_the_contrastive_example_equals_one_device():
    output = succeed("-n", 2, "--devices-per-process", 2, "examples/contrastive.py", cwd=ROOT)
    assert "equal to one device" in output
