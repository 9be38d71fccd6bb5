"""A value that is computed twice may differ in its last bit, and no comparison may notice.

XLA rounds differently only on some processors, so these tests change the bits themselves.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend import core

import dpjax
from dpjax._jaxpr.atoms import open_jaxpr
from dpjax._jaxpr.interpret import replaying
from tests.loss.one_device import rows_of, weights
from tests.oracle import assert_close, mesh_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def rounding_anew(jaxpr, sign):
    """`jaxpr`, in which each copy of a `tanh` but the first has errors of its own, row by row."""
    errors = (sign * (n % 8) * 2.0**-23 for n in itertools.count())
    (product,) = jax.make_jaxpr(lax.mul)(np.float32(1), np.float32(1)).eqns

    def changed(eqn):
        if eqn.primitive is not lax.tanh_p:
            return [eqn.replace(params={name: inside(x) for name, x in eqn.params.items()})]
        exact = core.Var(eqn.outvars[0].aval)
        factor = np.float32(1 + next(errors) * (1 + 2 * np.indices(exact.aval.shape)[0]))
        operands = [exact, core.Literal(factor, jax.typeof(factor))]
        return [
            eqn.replace(outvars=[exact]),
            eqn.replace(primitive=lax.mul_p, params=product.params, invars=operands),
        ]

    def inside(value):
        if type(value) is tuple:
            return tuple(map(inside, value))
        if not hasattr(value, "eqns"):
            return value
        opened = open_jaxpr(value)
        new = opened.replace(eqns=[own for eqn in opened.eqns for own in changed(eqn)])
        return new if opened is value else value.replace(jaxpr=new)

    return inside(jaxpr)


def hard_examples(h):
    losses = (h**2).sum(1)
    is_hard = losses >= -jnp.sort(-losses)[1]
    return (losses * is_hard).sum() / 2


def hard_examples_counted(h):
    losses = (h**2).sum(1)
    return losses.mean(where=losses > jnp.quantile(losses, 0.5, method="lower"))


def best_of_each_column(h):
    return jnp.where(h == h.max(0), h**3, 0).sum()


def clipped_at_a_quantile(h):
    return (jnp.minimum(h[:, 0], jnp.quantile(h[:, 0], 0.75, method="lower")) ** 2).mean()


def scaled_between_extremes(h):
    scaled = (h - h.min()) / (h.max() - h.min())
    return (h * (scaled > 0)).mean() + (jnp.clip(scaled, 0, 1) ** 2).mean()


def clipped_at_a_fixed_extreme(h):
    """An entry on a bound gets half of its gradient.

    A quotient would not do here: XLA multiplies by the reciprocal, so `x / x` need not be 1.
    """
    largest = lax.stop_gradient(abs(h).max(0))
    return (jnp.clip(h, -largest, largest) ** 2 + jnp.clip(2 * (abs(h) - largest), -1, 0)).mean()


def largest_of_the_largest(h):
    """The backward pass compares each row with its own maximum, which is gathered too."""
    largest = h.max(1)
    return (largest * (largest >= jnp.sort(largest)[-2])).mean()


def two_rounds_of_mining(h):
    losses = (h**2).sum(1)
    others = jnp.where(losses < losses.max(), losses, 0)
    return (others * (others == others.max())).sum()


def worst_case(h):
    return (h**2).max(0).mean()


def compared_in_a_checkpoint(h):
    return jax.checkpoint(lambda h, best: jnp.where(h == best, h**3, 0).sum())(h, h.max(0))


def compared_in_a_loop(h):
    best = h.max(0)
    return lax.map(lambda row: jnp.where(row == best, row**3, 0), h).sum()


def compared_by_a_difference(h):
    return (h**3 * (h - h.max(0) >= 0)).sum()


def weighted_by_rank(h):
    losses = (h**2).sum(1)
    return (losses * (losses[:, None] >= losses).mean(1)).mean()


def best_of_each_class(h):
    labels = h.argmax(1)
    best = jax.ops.segment_max(lax.stop_gradient(h[:, 0]), labels, h.shape[1])
    return jnp.where(h[:, 0] == best[labels], h[:, 1], 0).sum()


ENDS = [
    worst_case,
    best_of_each_class,
    compared_by_a_difference,
    weighted_by_rank,
    compared_in_a_checkpoint,
    compared_in_a_loop,
    hard_examples,
    hard_examples_counted,
    best_of_each_column,
    clipped_at_a_quantile,
    scaled_between_extremes,
    clipped_at_a_fixed_extreme,
    largest_of_the_largest,
    two_rounds_of_mining,
]


def assert_exact(loss, repeats=1, **options):
    mesh, batch = mesh_of(3), rows_of(18 // repeats).repeat(repeats, 0)
    init, step = dpjax.make_train_step(loss, optax.sgd(1.0), mesh=mesh, donate=False, **options)
    args = init(weights()), dpjax.shard(batch, mesh=mesh)
    jaxpr, shapes = jax.make_jaxpr(step, return_shape=True)(*args)
    expected = weights() - jax.jit(jax.grad(loss))(weights(), batch)
    for sign in (1, -1):
        state, _ = jax.jit(replaying(rounding_anew(jaxpr, sign), shapes))(*args)
        assert_close(state.params, expected, 1e-4)


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("recompute", [False, pytest.param("all", marks=pytest.mark.thorough)])
def test_in_stages(end, recompute):
    def loss(w, x):
        for _ in range(3):
            x = jnp.tanh(x @ w)
        value = end(x)
        for _ in range(8):  # So that the comparison is not in the last segment, which is kept.
            value += jnp.sin(x := jnp.sin(x @ w)).mean() / 8
        return value

    assert_exact(loss, accumulate=3, recompute=recompute)


@pytest.mark.parametrize("end", ENDS)
def test_in_a_layer_that_is_computed_again(end):
    def loss(w, x):
        def layer(x, _):
            h = jnp.tanh(x @ w)
            return h + end(h) / 8, None

        return (lax.scan(layer, x, length=2)[0] ** 2).mean()

    assert_exact(loss, recompute="elementwise")


def test_rows_that_tie_in_one_stage_and_not_in_the_next_get_the_whole_gradient():
    assert_exact(lambda w, x: worst_case(jnp.tanh(x @ w)), repeats=2, accumulate=3)
