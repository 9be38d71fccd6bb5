"""Unmodified one-device losses against `jax.value_and_grad` on the whole batch."""

import functools

import jax
import numpy as np
import optax
import pytest

import dpjax
from tests.loss.catalogue import (
    EVERY,
    make_batch,
    make_params,
)
from tests.oracle import assert_close, mesh_of, mine

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
EVEN, SHORT = 24, 13
IN_A_LOOP = ["batch_norm_in_scanned_layers"]
# One of each kind.
QUICK = {
    "token_mean",
    "token_mean_with_weight_decay",
    "soft_dice",
    "root_mean_square",
    "worst_case",
    "normalised_advantages",
    "mixup_by_roll",
    "dropout_from_a_fixed_key",
    "flax_batch_norm",
    "simclr",
}


@functools.cache
def expected(name, rows):
    loss = jax.value_and_grad(lambda p, b: EVERY[name](p, b).mean())
    return jax.device_get(jax.jit(loss)(make_params(), make_batch(rows)))


def check(name, devices, rows=(EVEN, SHORT), **options):
    fn = dpjax.value_and_grad(EVERY[name], mesh=mesh_of(devices), **options)
    for n in rows:
        output, grads = fn(make_params(), mine(make_batch(n)))
        assert_close((output.loss, grads), expected(name, n))


@pytest.mark.everywhere
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.quick] * (x in QUICK)) for x in EVERY]
)
def test_padded(name):
    check(name, 3, [SHORT])


@pytest.mark.thorough
@pytest.mark.parametrize("devices", [1, 3, 8])
@pytest.mark.parametrize("name", EVERY)
def test_even_and_then_padded(name, devices):
    check(name, devices)


@pytest.mark.slow
@pytest.mark.parametrize(
    "devices",
    [
        pytest.param(1, marks=pytest.mark.thorough),
        pytest.param(3, marks=pytest.mark.everywhere),
        pytest.param(8, marks=pytest.mark.thorough),
    ],
)
@pytest.mark.parametrize("name", [name for name in EVERY if name not in IN_A_LOOP])
def test_accumulated(name, devices):
    """On eight devices, each micro-batch has a single row."""
    check(name, devices, [SHORT], accumulate=3)


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY)
def test_one_row_on_each_device(name):
    check(name, 8, [7])


@pytest.mark.parametrize("name", ["simclr", "flax_batch_norm"])
def test_accumulated_in_stages(name):
    check(name, 3, [SHORT], accumulate=2)


@pytest.mark.parametrize("name", IN_A_LOOP)
def test_what_accumulation_cannot_make_exact_is_refused(name):
    with pytest.raises(ValueError, match=r"exact with accumulate=2: the code at .*catalogue\.py"):
        check(name, 3, accumulate=2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the table")
@pytest.mark.parametrize(
    "option", ["sparse", pytest.param("shard_optimizer", marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("name", EVERY)
def test_with_a_sharded_optimizer_or_a_sparse_table(name, option):
    init, step = dpjax.make_train_step(
        EVERY[name],
        optax.sgd(1.0, momentum=0.5),
        mesh=mesh_of(3),
        accumulate=1 if name in IN_A_LOOP or option == "shard_optimizer" else 2,
        **{option: ["table"] if option == "sparse" else True},
    )
    state, metrics = step(init(make_params()), make_batch(SHORT))
    moved = jax.tree.map(np.subtract, make_params(), state.params)
    assert_close((metrics["loss"], moved), expected(name, SHORT))
