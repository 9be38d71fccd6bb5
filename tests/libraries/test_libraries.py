"""Losses on other people's libraries, with default options, against one device."""

import contextlib
import functools
import importlib.util
import traceback
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from tests.libraries import keras_models, networks, objectives, probabilistic, solvers
from tests.loss.test_backward_rules import identity_with
from tests.oracle import mesh_of, mine, normal

CASES = {
    name: make
    for topic in (objectives, networks, keras_models, probabilistic, solvers)
    for name, make in topic.cases.items()
}
# The cases that may run under plain jit, and so be refused with `accumulate`.
UNDER_PLAIN_JIT = {
    "diffrax_backsolve_of_the_whole_batch",
    "linen_experts_by_ragged_dot",
    "linen_experts_with_a_capacity",
    "optax_inner_step",
    "ott_sinkhorn_between_batches",
}
# Each device repeats a gamma draw, or a solver on gathered values, beside a tiny model.
MORE_WORK = {"distrax_gamma_draws": 3.3, "keras_mixup": 3.3, "optimistix_root_of_a_batch_mean": 1.4}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("diffrax"), reason="needs dpjax[libraries]"),
]
EVEN, SHORT = 16, 13
SEED = 7
TOLERANCE = 1e-4


@functools.cache
def expected(name, rows):
    params, make_batch, loss = CASES[name]()
    fn = jax.jit(jax.value_and_grad(loss))
    value, grads = jax.device_get(fn(params, make_batch(rows), jax.random.key(SEED)))
    assert np.isfinite(value) and 0 < largest(grads) < np.inf, "the case itself is at fault"
    return value, grads


def largest(tree):
    return np.max([np.abs(x).max() for x in jax.tree.leaves(tree)])


def assert_near(actual, wanted, what):
    """Each leaf is judged by its largest entry.

    A gradient that is zero but for rounding, as of a bias before a softmax, has no scale of its
    own, and takes a tenth of the whole tree's.
    """
    least = largest(wanted) / 10

    def check(path, a, b):
        where = what + jax.tree_util.keystr(path)
        limits = {"rtol": 0, "atol": TOLERANCE * max(largest(b), least), "equal_nan": False}
        np.testing.assert_allclose(np.asarray(a), b, err_msg=where, strict=True, **limits)

    jax.tree.map_with_path(check, actual, wanted)


@contextlib.contextmanager
def only_allowed_warnings(name):
    """The libraries may warn of anything. dpjax may only say, once, that it uses plain jit."""
    package, seen = Path(dpjax.__file__).parent, []

    def record(message, category, filename, *_):
        # `filename` may be that of the user's code, so look at who called `warn` too.
        stack = reversed(traceback.extract_stack()[:-1])
        caller = next(f.filename for f in stack if not f.filename.endswith("warnings.py"))
        ours = any(Path(file).is_relative_to(package) for file in (filename, caller))
        if issubclass(category, UserWarning) and (ours or "plain jit" in str(message)):
            seen.append(str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = record
        yield
    assert all("plain jit" in message for message in seen), seen
    assert len(seen) <= (1 if name in UNDER_PLAIN_JIT else 0), seen


def check(name, devices, counts, **options):
    params, make_batch, loss = CASES[name]()
    wanted = {rows: expected(name, rows) for rows in counts}
    with only_allowed_warnings(name):
        fn = dpjax.value_and_grad(
            lambda p, b, ctx: loss(p, b, ctx.key), mesh=mesh_of(devices), **options
        )
        for rows, (value, gradient) in wanted.items():
            output, grads = fn(params, mine(make_batch(rows)), key=jax.random.key(SEED))
            assert_near(output.loss, value, f"on {rows} rows, the loss")
            assert_near(grads, gradient, f"on {rows} rows, the gradient")


@pytest.mark.parametrize(
    "devices",
    [pytest.param(3, marks=pytest.mark.everywhere), pytest.param(4, marks=pytest.mark.thorough)],
)
@pytest.mark.parametrize("name", CASES)
def test_exact_by_default(name, devices):
    check(name, devices, [EVEN, SHORT])


@pytest.mark.parametrize("name", CASES)
def test_accumulated_is_exact_or_refused(name):
    try:
        check(name, 3, [SHORT], accumulate=2)
    except ValueError as error:
        refused = "accumulate" in str(error) and "global_batch=False" in str(error)
        if not (refused and name in UNDER_PLAIN_JIT):
            raise


@pytest.mark.parametrize("options", [{}, {"shard_params": True, "accumulate": 2}], ids=str)
def test_a_solver_whose_field_clips_its_cotangent(options):
    import diffrax as dx

    clipped = identity_with(lambda g: jnp.clip(g, -0.002, 0.002))
    term = dx.ODETerm(lambda t, y, w: clipped(jnp.tanh(y @ w)))

    def loss(w, x):
        def solve(y0):
            return dx.diffeqsolve(term, dx.Euler(), 0, 1, 0.5, y0, w, max_steps=2).ys[0]

        return (jax.vmap(solve)(x) ** 2).mean()

    w, x = normal(0, 6, 6) / 3, normal(1, SHORT, 6)
    with only_allowed_warnings(None):
        init, step = dpjax.make_train_step(loss, optax.sgd(1.0), mesh=mesh_of(3), **options)
        state, _ = step(init(w), x)
    assert_near(w - np.asarray(state.params), jax.jit(jax.grad(loss))(w, x), "the gradient")


def flops(jitted, *args):
    """XLA's count for one device, in which each loop counts as one round."""
    return jitted.lower(*args).compile().cost_analysis()["flops"]


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:this function runs under plain jit")
@pytest.mark.parametrize("name", CASES)
def test_a_device_does_little_more_than_under_plain_jit(name, record_property):
    params, make_batch, loss = CASES[name]()
    mesh, key = mesh_of(4), jax.random.key(SEED)
    rows = 96 if name == "numpyro_subsampled_regression" else 256  # Its dataset has 100.
    batch = jax.device_put(make_batch(rows), jax.NamedSharding(mesh, jax.P(mesh.axis_names)))
    whole = jax.NamedSharding(mesh, jax.P())
    plain = flops(jax.jit(jax.value_and_grad(loss), out_shardings=whole), params, batch, key)
    fn = dpjax.value_and_grad(lambda p, b, ctx: loss(p, b, ctx.key), mesh=mesh)
    ours = flops(jax.jit(lambda p, b, key: fn(p, dpjax.Batch(b), key=key)), params, batch, key)
    record_property("summary", f"{name}: {ours / plain:.2f}x the FLOPs of plain jit")
    assert ours <= MORE_WORK.get(name, 1.3) * plain


def test_the_exceptions_name_cases():
    assert not (UNDER_PLAIN_JIT | MORE_WORK.keys()) - set(CASES)


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_with_tiles_and_recomputed(name):
    params, make_batch, loss = CASES[name]()
    keep = optax.GradientTransformation(optax.tree.zeros_like, lambda grads, *_: (grads, grads))
    with only_allowed_warnings(name):
        init, step = dpjax.make_train_step(
            lambda p, b, ctx: loss(p, b, jax.random.key(SEED)),
            keep,
            mesh=mesh_of(2),
            recompute="all",
            tile_bytes=256,
        )
        state, metrics = step(init(params), make_batch(SHORT))
    assert_near((metrics["loss"], state.opt_state), expected(name, SHORT), "")
