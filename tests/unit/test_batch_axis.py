"""The analysis of the row axis, on small traces. Nothing is compiled."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from dpjax._collectives.totals import as_floats, from_floats
from dpjax._core.placement import Split
from dpjax._jaxpr.linearity import Form, Forms
from dpjax._partition.rows.analysis import RowAnalysis
from dpjax._partition.rows.counts import fit_count
from dpjax._partition.rows.facts import Fact, Kind

pytestmark = pytest.mark.interpreters
SIZES = [4, 12]


def analyse(fn, *shape):
    """The analysis of `fn(x, key)`, and what it knows of the result."""
    key = jax.random.key(0)
    jaxprs = [jax.make_jaxpr(fn)(jax.ShapeDtypeStruct((n, *shape), "float32"), key) for n in SIZES]
    analysis = RowAnalysis(SIZES, has_own_gathers=False)
    plan = analysis.plan(jaxprs, [Fact(Split(0)), Fact()])
    return analysis, plan.results[0]


@pytest.mark.parametrize(
    ("fn", "rows"),
    [
        (lambda x: x.T, (2, 1)),
        (lambda x: x.reshape(-1, 3), (0, 4)),
        (lambda x: x.swapaxes(0, 1).reshape(-1, 3), (0, 1)),
        (lambda x: x.swapaxes(0, 1).ravel().reshape(2, 2, -1, 3), (2, 1)),
        (lambda x: jnp.einsum("nti,nsi->tns", x, x), (1, 1)),
        (lambda x: lax.scan(lambda c, x: (c + x, c), 0 * x[:, 0], x.swapaxes(0, 1))[1], (1, 1)),
        (lambda x: jnp.concatenate([x, x, x])[len(x) :], (0, 1)),
    ],
)
def test_where_the_rows_go(fn, rows):
    """The second axis is as long as the smaller batch."""
    _, result = analyse(lambda x, _: fn(x), 4, 3)
    assert (result.rows, result.coupling) == (Split(*rows), 0)


def layer(module):
    return lambda x, key: module.init_with_output(key, x)[0]


@pytest.mark.parametrize(
    "fn",
    [
        layer(nn.MultiHeadAttention(2, dropout_rate=0.1, deterministic=False)),
        layer(nn.GroupNorm(2)),
        layer(nn.ConvTranspose(2, (3,), (2,))),
        lambda x, key: nn.RNN(nn.LSTMCell(2), reverse=True, return_carry=True).init_with_output(
            key, x, seq_lengths=x[:, 0].argmax(1)
        )[0][0][0],
        lambda x, key: jax.random.categorical(key, x) + jax.random.beta(key, 2, 2),
        lambda x, key: jax.random.split(key, len(x)),
        lambda x, _: jax.image.resize(x, (len(x), 8, 4), "linear"),
        lambda x, _: lax.associative_scan(jnp.add, x, axis=1),
        lambda x, _: jnp.fft.rfft2(x),
        lambda x, _: jnp.interp(x, jnp.arange(3.0), jnp.ones(3)),
        lambda x, _: jax.vmap(jnp.searchsorted)(x[:, 0], x[:, 1]),
        lambda x, _: jax.scipy.stats.multivariate_normal.logpdf(x[:, 0], np.ones(4), jnp.eye(4)),
        lambda x, _: jnp.linalg.slogdet(x)[1] + jnp.linalg.eigh(x)[0][:, 0],
        lambda x, _: lax.fori_loop(0, 4, lambda i, y: y.at[:, i].set(x[:, i]), jnp.zeros_like(x)),
        lambda x, _: jax.vmap(lambda x: jnp.roll(x, x[0, :2].astype(int), (0, 1)))(x),
        lambda x, _: jnp.median(x, 1) + jnp.triu(x).var(1),
    ],
)
def test_ordinary_layers_raise_no_false_alarm(fn):
    _, result = analyse(fn, 4, 4)
    assert result.rows.axis == 0 and not result.coupling


@pytest.mark.parametrize(
    ("fn", "kinds"),
    [
        (lambda x: x - x.sum(0), {Kind.REDUCTION}),
        (lambda x: x / len(x), {Kind.COUNT}),
        (lambda x: x * jnp.arange(len(x))[:, None], {Kind.POSITION}),
        (lambda x: x[::-1], {Kind.MIXING}),
        (lambda x: x.reshape(2, -1).T, {Kind.MIXING}),
        (lambda x: jax.pure_callback(np.sin, jax.typeof(x), x), {Kind.KERNEL}),
        (jax.jit(lambda x: jnp.stack(list(x))), {Kind.UNFOLLOWED}),
    ],
)
def test_how_rows_see_other_rows(fn, kinds):
    analysis, result = analyse(lambda x, _: fn(x), 2)
    assert {site.kind for site in analysis.among(result.coupling)} == kinds


@pytest.mark.parametrize(
    ("fn", "form"),
    [
        (lambda x: x.mean(0).mean() + 2 * x.sum() / len(x) + 1, Form.MEAN),
        (lambda x: x.sum(), Form.LINEAR),
        (lambda x: x.sum() + x.mean(), Form.OTHER),
        (lambda x: x.mean() ** 2, Form.OTHER),
        (lambda x: x.mean().astype(int), Form.OTHER),
    ],
)
def test_what_is_a_mean(fn, form):
    assert analyse(lambda x, _: fn(x), 2)[1].form is form


@pytest.mark.parametrize(
    ("rule", "form"),
    [
        (lambda x, g: jnp.where(x > 0, g * jnp.cos(x), 0).sum(), Form.LINEAR),
        (lambda x, g: g + x, Form.OTHER),
        (lambda x, g: jnp.where(g > 0, g, 0), Form.OTHER),
    ],
)
def test_what_is_linear_in_a_cotangent(rule, form):
    jaxpr = jax.make_jaxpr(rule)(np.ones(2), np.ones(2))
    assert Forms().run(jaxpr, [Form.CONSTANT, Form.LINEAR]) == [form]


@pytest.mark.slow
@pytest.mark.parametrize("formula", [lambda n: 6 * n, lambda n: 2 / (n - 1), lambda n: n**-0.5])
def test_a_formula_for_the_count_holds_at_other_counts(formula):
    count = fit_count([np.float32(formula(n)) for n in SIZES], SIZES, np.dtype("float32"))
    assert count.at(jnp.array(7)) == pytest.approx(formula(7))


def test_integers_add_exactly_as_floats():
    parts = jnp.array([[2**30, -5], [2**24 + 1, -(2**30)], [-7, 3]])
    assert from_floats(as_floats(parts).sum(0), parts[0]).tolist() == parts.sum(0).tolist()
