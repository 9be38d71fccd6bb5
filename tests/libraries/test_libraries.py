"""Losses on other people's libraries, with default options, against one device."""

import contextlib
import functools
import importlib.util
import traceback
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest

import dpjax
from tests.libraries import keras_models, networks, objectives, probabilistic, solvers
from tests.oracle import mesh_of, mine

CASES = {
    name: make
    for topic in (objectives, networks, keras_models, probabilistic, solvers)
    for name, make in topic.cases.items()
}
# The cases that may run under plain jit, and those that may be refused with `accumulate`.
UNDER_PLAIN_JIT = {
    "diffrax_adaptive_steps",
    "diffrax_backsolve_of_the_whole_batch",
    "diffrax_ode_for_each_row",
    "diffrax_sde",
    "lineax_least_squares_over_rows",
    "lineax_solve_for_each_row",
    "lineax_tridiagonal_smoothing",
    "linen_experts_by_ragged_dot",
    "linen_experts_with_a_capacity",
    "optax_inner_step",
    "optimistix_equilibrium_for_each_row",
    "optimistix_newton_for_each_row",
    "optimistix_root_of_a_batch_mean",
    "ott_sinkhorn_between_batches",
    "rlax_vtrace",  # Only where a device has as many rows as a sequence has steps.
}
REFUSED_WITH_ACCUMULATE = UNDER_PLAIN_JIT - {"rlax_vtrace"} | {
    "distrax_gamma_draws",
    "distrax_reinforce_with_a_batch_baseline",
    "equinox_batch_norm",
    "haiku_batch_norm",
    "jraph_attention_on_joined_graphs",
    "jraph_network_on_joined_graphs",
    "keras_batch_norm",
    "keras_circle",
    "keras_mean_beside_a_roll",
    "linen_residual_block",
    "optax_hardest_negative_triplets",
    "optax_ntxent",
    "rlax_ppo_with_normalized_advantages",
    "scipy_gaussian_process",
}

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
        if not (refused and name in REFUSED_WITH_ACCUMULATE):
            raise


def test_the_exceptions_name_cases():
    assert not (REFUSED_WITH_ACCUMULATE | UNDER_PLAIN_JIT) - set(CASES)
