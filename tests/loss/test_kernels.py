"""Kernels, callbacks and solvers are exact, and split where rows are known to be independent."""

import functools
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.compute_on import compute_on
from jax.experimental.custom_partitioning import custom_partitioning

import dpjax
from dpjax.testing import assert_matches_single_device
from tests import jobs
from tests.loss.one_device import (
    FALLBACK,
    WIDTH,
    assert_exact,
    assert_split,
    lowered,
    rows_of,
    says_once,
    weights,
)
from tests.oracle import assert_close, mesh_of, normal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
everywhere = pytest.mark.everywhere


def with_gradient(kernel):
    """`kernel` is linear and its own transpose."""
    fn = jax.custom_vjp(kernel)
    fn.defvjp(lambda x: (kernel(x), None), lambda _, g: (kernel(g),))
    return fn


def pallas(change):
    def kernel(x, out):
        out[...] = change(x[...])

    return lambda x: pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(
        x
    )


def callback(change, **options):
    return lambda x: jax.pure_callback(
        lambda x: change(np.asarray(x)), jax.ShapeDtypeStruct(x.shape, x.dtype), x, **options
    )


def partitioned(kernel, rule):
    fn = custom_partitioning(lambda x: kernel(x))

    def partition(mesh, shapes, result):
        return mesh, kernel, result.sharding, (result.sharding,)

    fn.def_partition(partition=partition, sharding_rule=rule)
    return fn


def on_the_host(x):
    if jax.__version_info__ < (0, 11):
        return compute_on("device_host")(jax.jit(jnp.sin))(x)
    space = jax.memory.Space.Device
    return compute_on(jnp.sin, compute_type="device_host", out_memory_spaces=space)(x)


def optimised_for_remat(x):
    fn = jax.custom_vjp(lambda x: jnp.sin(x))
    fn.defvjp(lambda x: (jnp.sin(x), jnp.cos(x)), lambda r, g: (r * g,), optimize_remat=True)
    return fn(x)


def solved(row):
    return jax.scipy.sparse.linalg.cg(lambda v: (2 + row**2) * v + v.mean(), row)[0]


def centred_features(x):
    return x - x.mean(-1, keepdims=True)


def centred_rows(x):
    return x - x.mean(0)


RECORDED = {
    "vmap of a Pallas kernel": jax.vmap(with_gradient(pallas(centred_features))),
    "vmap of a callback": jax.vmap(
        with_gradient(callback(centred_features, vmap_method="expand_dims"))
    ),
    "a sequential callback": jax.vmap(
        with_gradient(callback(centred_features, vmap_method="sequential"))
    ),
    "custom_partitioning of plain code": with_gradient(partitioned(centred_features, "i j -> i j")),
    "custom_partitioning of a kernel": with_gradient(
        partitioned(pallas(centred_features), "... j -> ... j")
    ),
    "two vmaps of a callback": lambda x: jax.vmap(
        jax.vmap(jax.jit(with_gradient(callback(centred_features, vmap_method="broadcast_all"))))
    )(jnp.stack([x, x**2])).sum(0),
    "compute_on": on_the_host,
    "optimize_remat": optimised_for_remat,
    "error_if": lambda x: eqx.error_if(x, x > 9, "too large"),
    "vmap of error_if": jax.vmap(lambda x: eqx.error_if(x, x[0] > 9, "too large")),
    "vmap of cg": jax.vmap(solved),
    "scaled_dot": lambda x: (
        x * lax.scaled_dot(lax.stop_gradient(x), jnp.eye(WIDTH), preferred_element_type=float)
    ),
}
OPAQUE = {
    "a Pallas kernel": with_gradient(pallas(centred_rows)),
    "a callback": with_gradient(callback(centred_rows)),
    "a callback that vmap could batch": with_gradient(
        callback(centred_rows, vmap_method="expand_dims")
    ),
    "a callback that a vmap passes by": lambda x: jax.vmap(
        lambda by: by * with_gradient(callback(centred_rows, vmap_method="expand_dims"))(x)
    )(jnp.arange(2.0)).sum(0),
    "vmap of a kernel over features": jax.vmap(with_gradient(pallas(centred_rows)), 1, 1),
    "vmap of a callback over features": jax.vmap(
        with_gradient(callback(centred_features, vmap_method="broadcast_all")), 1, 1
    ),
}


def loss_with(layer):
    def loss(w, x, _):
        real = x[:, 0] > 0
        return (jnp.sin(layer(jnp.tanh(x @ w)) @ w).sum(1) * real).sum() / real.sum()

    return loss


@pytest.mark.parametrize("name", RECORDED)
def test_rows_that_jax_records_as_independent_are_split(name):
    assert_exact(loss_with(RECORDED[name]), accumulate=2)
    assert_split(loss_with(RECORDED[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPAQUE)
def test_any_other_kernel_runs_on_all_rows_and_says_so(name):
    with says_once(r"test_kernels\.py:\d+.*every device runs it.*dpjax\.rowwise"):
        assert_exact(loss_with(OPAQUE[name]), (12, 13))
    with says_once("every device runs it"):
        assert_exact(loss_with(OPAQUE[name]), accumulate=2)


def test_an_ffi_call_is_split_under_vmap_alone():
    """Nothing runs, since there is no such kernel."""

    def kernel(x):
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return jax.ffi.ffi_call("kernel", shape, vmap_method="broadcast_all")(x)

    assert_split(loss_with(jax.vmap(with_gradient(kernel))))
    with says_once("every device runs it"):
        assert "all_gather" in lowered(loss_with(with_gradient(kernel)))


def test_block_scaled_products_are_split():
    """Nothing runs, since the kernel needs a GPU."""
    config = jax.nn.get_scaled_dot_general_config("mxfp8")

    def predict(w, x):
        dims = ((2,), (1,)), ((), ())
        return jax.nn.scaled_dot_general(x, w, dims, configs=[config] * 3).mean()

    w, x = np.ones((32, 32), np.float32), np.ones((12, 32, 32), np.float32)
    fn = dpjax.value_and_grad(predict, mesh=mesh_of(3))
    assert "all_gather" not in str(jax.make_jaxpr(fn)(w, x))


@pytest.mark.slow
def test_an_error_in_one_row_is_raised_and_nothing_hangs(tmp_path):
    """In a process of its own, since JAX raises the error again in later programs."""
    script = """
        import dpjax, equinox, numpy as np

        fn = dpjax.value_and_grad(lambda w, x: w * equinox.error_if(x, x > 11, "too large"))
        print(fn(1.0, np.arange(13.0)))
    """
    process = jobs.start(sys.executable, jobs.write(tmp_path, script), JAX_NUM_CPU_DEVICES="4")
    status, output = jobs.finish(process)
    assert status == 1 and "RuntimeError: too large" in output and "stuck" not in output


def experts(w, tokens):
    """Each token goes through one of two experts. They are sorted by expert, and sorted back."""
    chosen = (tokens[:, 0] > 0).astype(int)
    order = jnp.argsort(chosen)
    results = lax.ragged_dot(tokens[order], jnp.stack([w, w.T]), jnp.bincount(chosen, length=2))
    return results[jnp.argsort(order)]


def mixture(declare):
    def loss(w, x, _):
        tokens = jnp.stack([x, jnp.cos(x)], 1).reshape(-1, WIDTH)
        return jnp.sin(declare(experts)(w, tokens)).mean()

    return loss


@everywhere
@pytest.mark.parametrize(
    "options", [{}, {"accumulate": 2}, {"devices": 8, "accumulate": 2}], ids=str
)
def test_a_mixture_of_experts_is_split_under_rowwise(options):
    loss = mixture(functools.partial(dpjax.rowwise, in_axes=(None, 0)))
    assert_exact(loss, **options)
    if dpjax.init().size == 1:
        assert_split(loss)


def test_without_rowwise_it_is_exact_under_plain_jit():
    with says_once(rf"{FALLBACK}.*test_kernels\.py:\d+.*ragged_dot.*dpjax\.rowwise"):
        assert_exact(mixture(lambda fn: fn))


KERNEL = with_gradient(callback(centred_features))
PALLAS = with_gradient(pallas(centred_features))
DECLARED = {
    "a callback": dpjax.rowwise(KERNEL),
    "a Pallas kernel": dpjax.rowwise(PALLAS),
    "other axes": lambda x: dpjax.rowwise(lambda t: KERNEL(t.T), 1, 0)(x.T),
    "pytrees and static values": lambda x: dpjax.rowwise(
        lambda tree, name, *, by: {
            name: KERNEL(tree["x"]) * tree["scale"] * by,
            "n": tree["scale"],
        },
        ({"x": 0, "scale": None}, None),
        {"y": 0, "n": None},
    )({"x": x, "scale": jnp.arange(4.0)}, "y", by=2)["y"],
    "under vmap, as in an ensemble": lambda x: jax.vmap(dpjax.rowwise(PALLAS))(
        jnp.stack([x, jnp.sin(x)])
    ).prod(0),
    "inside scan and remat": lambda x: lax.scan(
        jax.checkpoint(lambda x, _: (dpjax.rowwise(with_gradient(pallas(jnp.negative)))(x), 0)),
        x,
        length=2,
    )[0],
}


@pytest.mark.parametrize("name", DECLARED)
def test_what_rowwise_declares_is_split(name):
    assert_exact(loss_with(DECLARED[name]), accumulate=2)
    assert_split(loss_with(DECLARED[name]))


@pytest.mark.parametrize(
    "layer",
    [
        lambda x: dpjax.rowwise(centred_rows, 1, 1)(x),
        lambda x: dpjax.rowwise(lambda x, keys: x @ keys.T @ keys / 9, (0, None))(x, x),
        dpjax.rowwise(lambda x: x * jax.random.normal(jax.random.key(0), x.shape)),
        lambda x: jax.vmap(dpjax.rowwise(centred_rows, 1, 1))(jnp.stack([x, jnp.sin(x)])).prod(0),
    ],
    ids=["a promise about features", "rows in an argument without", "a draw inside", "under vmap"],
)
def test_rowwise_promises_no_more_than_it_says(layer):
    assert_exact(loss_with(layer))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_gradient_inside_the_loss_sums_over_rows_what_rowwise_closes_over(axis):
    def layer(x):
        def energy(keys):
            return (dpjax.rowwise(lambda queries: queries + keys.sum(axis))(x) ** 2).sum()

        return jnp.moveaxis(jax.grad(energy)(jnp.moveaxis(x, 0, axis)), axis, 0) / 99

    assert_exact(loss_with(layer))


def test_a_false_declaration_is_caught():
    def loss_fn(w, x):
        return jnp.sin(dpjax.rowwise(centred_rows)(x @ w)).mean()

    with pytest.raises(AssertionError, match="dpjax.rowwise in which a row's result depends"):
        assert_matches_single_device(loss_fn, optax.sgd(0.1), weights(), rows_of(16))


@pytest.mark.slow
def test_outside_dpjax_rowwise_changes_nothing():
    x, declared = normal(0, 5, 4), dpjax.rowwise(centred_rows, 1, 1)
    assert type(declared(x)) is np.ndarray
    for transform in (jax.jit, jax.jacobian, jax.vmap):
        given = np.stack([x, 2 * x]) if transform is jax.vmap else x
        assert_close(transform(declared)(given), transform(centred_rows)(given))


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (((0, 0), 0), r"in_axes=\(0, 0\), which does not fit"),
        ((2, 0), "no axis 2"),
        ((0, "a"), "out_axes='a'"),
    ],
)
def test_bad_axes_are_named(axes, message):
    with pytest.raises(ValueError, match=message):
        jax.jit(dpjax.rowwise(jnp.sin, *axes))(np.ones((3, 2)))
