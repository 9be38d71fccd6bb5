"""The MNIST example, whose loss has BatchNorm, dropout and a random shift for each row."""

import jax
import optax
import pytest

import dpjax
from examples import mnist
from tests.oracle import mesh_of, mine

pytestmark = [
    pytest.mark.slow,
    pytest.mark.everywhere,
    pytest.mark.filterwarnings("error::UserWarning"),
]


def test_a_step_on_real_digits_is_one_devices_and_uses_buckets():
    digits = mine(jax.tree.map(lambda x: x[::160], mnist.load()[0]))
    model_state = mnist.CNN().init(jax.random.key(0), digits["image"][:1], train=False)
    params, optimizer = model_state.pop("params"), optax.sgd(0.1)
    dpjax.testing.assert_matches_single_device(
        mnist.loss_fn, optimizer, params, digits, model_state=model_state, mesh=mesh_of(3)
    )
    init, step = dpjax.make_train_step(mnist.loss_fn, optimizer, mesh=mesh_of(3))
    text = step.lower(init(params, model_state=model_state), digits).as_text(debug_info=True)
    assert "dpjax_bucket_0" in text and "all_gather" not in text
