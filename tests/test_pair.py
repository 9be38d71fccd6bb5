"""What two processes with one device each do differently."""

import jax.numpy as jnp
import optax
import pytest

import dpjax
from dpjax._world.compat import barriers_stop_fusion
from tests.oracle import assert_close, mine, normal, train, train_plainly

pytestmark = [pytest.mark.everywhere, pytest.mark.several]


@pytest.mark.parametrize("bucket_bytes", ["auto", 1 << 20])
def test_large_buckets_are_swapped_unless_the_user_chose_a_size(bucket_bytes):
    def losses(w, x):
        return jnp.tanh(x @ w) ** 2

    w, batches, sgd = normal(0, 1024, 1024) / 32, [normal(i, 7, 1024) for i in (1, 2)], optax.sgd(9)
    state, _ = train(losses, sgd, w, batches, bucket_bytes=bucket_bytes)
    assert_close(state.params, train_plainly(lambda w, x: losses(w, x).mean(), sgd, w, batches)[0])
    assert len({x.tobytes() for x in dpjax.host.all_gather(state.params)}) == 1
    _, step = dpjax.make_train_step(losses, sgd, bucket_bytes=bucket_bytes)
    table = str(step.explain(state, mine(batches[0])))
    assert ("collective-permute" in table) == (bucket_bytes == "auto" and barriers_stop_fusion())


@pytest.mark.parametrize(("wire", "tolerance"), [("bf16", 2e-2), ("fp16", 3e-3)])
def test_swapped_halves_leave_both_with_the_same_bits(wire, tolerance):
    x = normal(0, 7, 1 << 16)
    state, _ = train(lambda w, x: x @ w, optax.sgd(1.0), 0 * x[0], [x], compression=wire)
    assert tolerance / 100 < abs(state.params + x.mean(0)).max() < tolerance
    assert len({x.tobytes() for x in dpjax.host.all_gather(state.params)}) == 1
