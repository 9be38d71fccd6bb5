"""Plans follow the hosts that a job really has."""

import pytest

from dpjax._core.topology import devices_per_host
from tests.jobs import ROOT, succeed, write

ROUND_ROBIN = """
import warnings
from unittest import mock
import jax, numpy as np, optax, dpjax
from dpjax._runtime.mesh import owners, topology_of
from tests.oracle import assert_close, normal

with mock.patch("dpjax._runtime.world._lowest_ranks", lambda _: (0, 1, 0, 1)):
    world = dpjax.init()
assert owners(world.mesh) == [0, 2, 1, 3] and topology_of(world.mesh).link.per_host == 2
warnings.filterwarnings("error", ".*do not follow")

def loss_fn(params, x):
    for w in params:
        x = jax.numpy.tanh(x @ w)
    return (x.cumsum(0) ** 2).mean()

rows, params = normal(0, 13, 256), [normal(i, 256, 256) / 16 for i in range(1, 4)]
muon = optax.contrib.muon(0.1)
updates, _ = muon.update(jax.grad(loss_fn)(params, rows), muon.init(params), params)
for options in ({}, {"shard_params": 2}):
    init, step = dpjax.make_train_step(loss_fn, muon, **options)
    (batch,) = dpjax.batches(rows, 13)
    assert "owners" in str(step.explain(init(params), batch))
    state, _ = step(init(params), batch)
    whole = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(world.mesh, jax.P()))(state.params)
    assert_close(whole, optax.apply_updates(params, updates), 1e-4)
assert_close(dpjax.predict(lambda _, x: x, state, dpjax.batches(rows, 5)), rows, 0)
own = np.array_split(rows, 4)[world.rank]
for batches in ([own], dpjax.shard_batches([own])):
    assert_close(dpjax.predict(lambda _, x: x, state, batches), rows, 0)
"""


@pytest.mark.parametrize(
    ("hosts", "size"), [("aaaabbbb", 4), ("aabbcc", 2), ("aaaabb", 2), ("abab", 1), ("aaa", 3)]
)
def test_the_devices_that_surely_share_a_host(hosts, size):
    assert devices_per_host(hosts) == size


@pytest.mark.slow
def test_ranks_that_take_turns_on_two_hosts(tmp_path):
    succeed("-n", 4, write(tmp_path, ROUND_ROBIN), cwd=ROOT, PYTHONPATH=str(ROOT))
