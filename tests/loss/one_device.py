"""Comparing `value_and_grad`, under its default options, with plain JAX on one device."""

import contextlib
import re
import warnings

import jax
import numpy as np

import dpjax
from tests.oracle import assert_close, mesh_of, mine, normal

WIDTH = 4
FALLBACK = "runs under plain jit"


def weights():
    return normal(0, WIDTH, WIDTH) / 2


def rows_of(count):
    """Later rows are larger, so no device's share looks like the whole."""
    return normal(1, count, WIDTH) + np.float32(np.linspace(0, 1, count))[:, None]


def assert_exact(loss, counts=(13,), devices=3, tolerance=2e-5, key=None, **options):
    """`loss(w, x, key)` on batches of each of `counts` rows, through one function."""
    key = jax.random.key(7) if key is None else key
    ours = dpjax.value_and_grad(
        lambda w, x, ctx: loss(w, x, ctx.key), mesh=mesh_of(devices), **options
    )
    plain = jax.jit(jax.value_and_grad(lambda *args: loss(*args).mean()))
    for count in counts:
        expected = plain(weights(), rows_of(count), key)
        output, grad = ours(weights(), mine(rows_of(count)), key=key)
        scale = max(1, *(float(abs(x).max()) for x in expected))
        assert_close((output.loss, grad), expected, tolerance * scale)


def lowered(loss, count=12, devices=3, **options):
    """The text of the program for `loss(w, x, key)`."""
    fn = dpjax.value_and_grad(
        lambda w, x, ctx: loss(w, x, ctx.key), mesh=mesh_of(devices), **options
    )
    run = jax.jit(lambda w, x, key: fn(w, x, key=key))
    return run.lower(weights(), rows_of(count), jax.random.key(0)).as_text()


def assert_split(loss, **options):
    """No array in the program has all of the batch's 51 rows, but for the batch itself."""
    text = lowered(loss, 51, **options)
    mapped = text[text.index("sdy.manual_computation") :].partition("\n")[2]
    assert "all_gather" not in mapped
    assert not re.search(r"tensor<(\d+x)*51x", re.sub(r".*\} : \(tensor.*", "", mapped))


@contextlib.contextmanager
def says_once(pattern):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield
    said = [str(x.message) for x in seen if x.category is UserWarning]
    assert len(said) == 1 and re.search(pattern, said[0], re.DOTALL), said
