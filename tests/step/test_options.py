"""Every pair of step options, on however many devices the job has."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from tests.oracle import assert_close, mesh_of, normal, train, train_plainly

pytestmark = pytest.mark.everywhere
PARAMS = {"table": normal(0, 500, 32), "layers": normal(1, 2, 32, 32) / 6, "bias": normal(2, 32)}
# Three rows give gradients of low rank, which PowerSGD(8) sends whole.
BATCHES = [np.array([3, 499, 3]), np.array([7, 3, 40])]
CLIPPED = optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1.0))
TOLERANCES = {None: 1e-5, "bf16": 3e-4, "fp16": 4e-5, dpjax.PowerSGD(8): 1e-5}
# With each compression and each of sparse and shard_optimizer, these make all pairs.
OTHERS = {"accumulate": 2, "bucket_bytes": 4096, "skip_nonfinite": True, "donate": False}


def losses(params, ids):
    x, _ = jax.lax.scan(
        lambda x, w: (jnp.tanh(x @ w), None), params["table"][ids], params["layers"]
    )
    return (x + params["bias"]) ** 2


@pytest.mark.slow
@pytest.mark.parametrize("compression", TOLERANCES, ids=str)
@pytest.mark.parametrize("option", [{"sparse": ["table"]}, {"shard_optimizer": True}], ids=str)
def test_options_together_give_the_one_device_result(compression, option):
    options = {"mesh": mesh_of(3), "compression": compression, **option, **OTHERS}
    state, _ = train(losses, CLIPPED, PARAMS, BATCHES, **options)
    expected, _ = train_plainly(lambda p, x: losses(p, x).mean(), CLIPPED, PARAMS, BATCHES)
    assert_close(state.params, expected, TOLERANCES[compression])


@pytest.mark.parametrize("name", ["shard_optimizer", "skip_nonfinite", "donate"])
def test_a_flag_is_not_text(name):
    with pytest.raises(TypeError, match=f"{name}='False'"):
        dpjax.make_train_step(losses, CLIPPED, **{name: "False"})
