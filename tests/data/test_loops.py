"""Loops over batches use each row once: with peeks, breaks, own epochs and several processes."""

import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dpjax
from dpjax._step import replicas
from tests.data.test_data import real
from tests.oracle import assert_close, mesh_of, mine

everywhere = pytest.mark.everywhere


def loader():
    return [mine(np.arange(start, start + 4)) for start in (0, 4, 8)]


def rows(batches):
    return [i for batch in batches for i in real(batch)]


def count(batches):
    return dpjax.evaluate(lambda _, ids: {"rows": (ids >= 0).sum()}, None, batches)["rows"]


@everywhere
def test_each_loop_over_a_list_is_whole():
    train = dpjax.shard_batches(loader())
    assert [rows(train) for _ in range(3)] == [list(range(12))] * 3
    # A loop that stops at the last batch has not seen the end.
    assert [rows(itertools.islice(train, 3)) for _ in range(2)] == [list(range(12))] * 2


@everywhere
def test_each_loop_has_an_order_of_its_own_and_a_peek_changes_none():
    train = dpjax.batches(np.arange(12), 4, shuffle=True)
    next(iter(train))
    expected = rows(dpjax.batches(np.arange(12), 4, shuffle=True, epochs=2))
    assert rows(train) + rows(train) == expected and expected[:12] != expected[12:]


@everywhere
def test_a_used_up_generator_is_an_error():
    train = dpjax.shard_batches(generator := (x for x in loader()))
    assert rows(train) == list(range(12))
    for again in (train, dpjax.shard_batches(generator)):
        with pytest.raises(ValueError, match="used up"):
            list(again)


@pytest.mark.parametrize("peek", [next, lambda batches: next(iter(batches))])
@pytest.mark.parametrize(
    "make",
    [
        lambda: dpjax.shard_batches(x for x in loader()),
        lambda: dpjax.shard_batches(loader()),
        lambda: dpjax.batches(np.arange(12), 4),
    ],
)
def test_evaluate_after_a_peek_is_whole(make, peek):
    peek(batches := make())
    assert count(batches) == 12


def test_evaluate_of_a_half_used_loader_is_refused():
    batches = dpjax.shard_batches(loader())
    list(itertools.islice(batches, 2))
    with pytest.raises(ValueError, match="2 of these batches have been taken"):
        count(batches)


@pytest.mark.parametrize("source", [dpjax.shard_batches, lambda x: dpjax.batches(np.hstack(x), 4)])
def test_a_batch_that_next_took_is_trained_on_or_refused(source):
    init, step = dpjax.make_train_step(lambda w, ids: -w[ids].sum(), optax.sgd(1))
    next(train := source(loader()))
    with pytest.raises(ValueError, match=r"call next\(iter\(batches\)\)"):
        step(init(np.zeros(12)), next(iter(train)))
    train = source(loader())
    state, _ = jax.jit(step)(init(np.zeros(12)), next(train))
    for batch in train:
        state, _ = step(state, batch)
    assert_close(state.params, np.ones(12), 0)


@pytest.mark.parametrize("at", [0, 1, 2])
@pytest.mark.parametrize("source", [dpjax.shard_batches, lambda x: dpjax.batches(np.hstack(x), 4)])
def test_a_peek_inside_a_loop_takes_nothing(source, at):
    train, seen = source(loader()), []
    for _ in range(2):
        for number, batch in enumerate(train):
            seen += real(batch)
            if number == at:
                next(iter(train), None)
    assert seen == list(range(12)) * 2


def test_the_scripts_own_set_epoch_stands():
    class Loader(list):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield np.array([self.epoch])

    train = dpjax.shard_batches(own := Loader())
    assert [own.set_epoch(epoch) or rows(train) for epoch in (5, 6, 7)] == [[5], [6], [7]]
    train = dpjax.shard_batches(Loader())
    assert [rows(train) for _ in range(3)] == [[0], [1], [2]]


def test_a_variance_from_per_row_values_is_the_datasets():
    x = np.arange(12.0) ** 2
    found = dpjax.evaluate(lambda _, x: {"v": (x - x.mean()) ** 2}, None, dpjax.batches(x, 5))
    assert found["v"] == pytest.approx(x.var(), rel=1e-6)


@pytest.mark.parametrize("source", [dpjax.shard_batches, lambda x: dpjax.batches(np.hstack(x), 4)])
def test_endless_peeks_get_one_batch_and_a_warning(source):
    train = source(loader())
    with pytest.warns(UserWarning, match=r"call next\(batches\)"):
        for _ in range(10):
            assert real(next(iter(train))) == [0, 1, 2, 3]


@everywhere
def test_data_that_is_made_inside_the_users_jit():
    init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(1), mesh=mesh_of(4))
    state, _ = jax.jit(lambda state: step(state, dpjax.Batch(jnp.arange(7.0))))(init(0.0))
    state, _ = step(state, dpjax.Batch(mine(np.arange(5.0))))
    assert_close(state.params, -3 - 2)


@everywhere
def test_left_padding_keeps_the_last_token_last():
    parts = [np.arange(4 * n).reshape(4, n) + 1 for n in (5, 6, 5)]
    train = dpjax.shard_batches(list(map(mine, parts)), pad=-100, pad_side="left")
    last = dpjax.predict(lambda _, tokens: tokens[:, -1], None, train)
    assert last.tolist() == [row[-1] for part in parts for row in part]
    filled = [np.pad(x, [(0, 0), (8 - x.shape[1], 0)], constant_values=-100) for x in parts]
    assert_close(dpjax.predict(lambda _, tokens: tokens, None, train), np.concatenate(filled), 0)


def test_predict_has_one_fill_for_each_key():
    parts = [{"tokens": np.ones((2, n), int), "labels": np.ones((2, n), int)} for n in (5, 6)]
    train = dpjax.shard_batches(parts, pad={"tokens": 7, "labels": -100})
    found = dpjax.predict(lambda _, batch: batch, None, train)
    assert {k: set(x.ravel()) for k, x in found.items()} == {"tokens": {1, 7}, "labels": {1, -100}}


def test_one_fill_for_all_leaves_rounds_only_sequences():
    shapes = {"image": (4, 28, 28), "features": (4, 10), "tokens": (4, 20), "weights": (4, 20)}
    batch = {k: np.ones(x, int if k in ("tokens", "image") else float) for k, x in shapes.items()}
    padded = {k: x.shape[1:] for k, x in dpjax.shard(batch, pad=0).data.items()}
    assert padded == {"image": (28, 28), "features": (10,), "tokens": (32,), "weights": (32,)}
    assert dpjax.shard(batch, pad={"features": 0}).data["features"].shape[1:] == (16,)


@everywhere
@pytest.mark.several
def test_a_loader_that_all_processes_share_is_refused():
    shared = [np.arange(start, start + 4.0) for start in range(0, 40, 4)]
    shuffled = np.random.default_rng(dpjax.init().rank).permutation(40).reshape(10, 4)
    for same in (shared, (x[:1] for x in shared), list(shuffled)):
        with pytest.raises(ValueError, match="every process has read the same rows"):
            list(dpjax.shard_batches(same))
    init, step = dpjax.make_train_step(lambda w, x: w * x, optax.sgd(1))
    with pytest.raises(ValueError, match="every process has read the same rows"):
        state = init(0.0)
        for batch in shared:
            state, _ = step(state, batch)
    constant = [np.ones((4, n)) for n in range(1, 6)]
    assert len(list(dpjax.shard_batches(constant, pad=0))) == 5


@everywhere
@pytest.mark.several
def test_other_libraries_see_the_job():
    world = dpjax.init()
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    assert [int(os.environ[name]) for name in names] == [world.rank, world.size] * 2


@everywhere
@pytest.mark.several
def test_values_that_differ_by_process_are_refused(tmp_path):
    def with_own_rate(state):
        state.opt_state.hyperparams["learning_rate"] = np.float32(0.1 + dpjax.init().rank)
        return state

    optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=0.1)
    init, step = dpjax.make_train_step(lambda w, x: w * x, optimizer)
    with pytest.raises(ValueError, match="(?s)learning_rate.*must not depend on the rank"):
        step(with_own_rate(init(0.0)), np.ones(2))
    state = step(init(0.0), np.ones(2))[0]
    state = step(with_own_rate(state), np.ones(2))[0]
    with pytest.raises(ValueError, match="differ between devices"):
        dpjax.Checkpoints(dpjax.host.broadcast_object(tmp_path)).save(state)
    with pytest.raises(ValueError, match=r"(?s)differ between devices.*state\.params"):
        for _ in range(5):
            state, _ = step(state, np.ones(2))


@everywhere
@pytest.mark.several
@pytest.mark.parametrize("size", [3, 20_479])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_each_of_many_leaves_is_compared_in_its_turn(size, dtype):
    world = dpjax.init()

    def copies(value):
        on_devices = [jax.device_put(value, device) for device in world.mesh.local_devices]
        sharding = jax.NamedSharding(world.mesh, jax.P())
        return jax.make_array_from_single_device_arrays(value.shape, sharding, on_devices)

    equal = np.ones(size, jnp.dtype(dtype))
    state = [copies(equal)] * 150
    for calls in (8, 128, 256):
        replicas.check_when_due(state, calls)
    state[101] = copies(np.where(np.arange(size) == 1, 1 + 9 * world.rank, 1).astype(equal.dtype))
    with pytest.raises(ValueError, match=r"state\[101\]"):
        for calls in (8, 16, 32):
            replicas.check_when_due(state, calls)
    # A difference that is the same in every element.
    with pytest.raises(ValueError, match=r"state\[0\]"):
        replicas.check_when_due([copies(np.full(size + 1, 1 + world.rank, equal.dtype))], 8)


@pytest.mark.parametrize("size", [1, 2, 3, 8])
@pytest.mark.parametrize("shuffle", [True, False])
def test_the_repeats_of_a_distributed_sampler_are_left_out(size, shuffle):
    data = pytest.importorskip("torch").utils.data
    seen = [[], []]
    for rank in range(3):
        sampler = data.DistributedSampler(range(11), 3, rank, shuffle)
        train = dpjax.shard_batches(data.DataLoader(range(11), size, sampler=sampler))
        for epoch in seen:
            epoch += rows(train)
        assert count(data.DataLoader(range(11), size, sampler=sampler)) == 4 - (rank == 2)
    assert sorted(seen[0]) == sorted(seen[1]) == list(range(11))
    assert (seen[0] != seen[1]) == shuffle


@everywhere
@pytest.mark.several
def test_one_dataset_that_each_process_shuffles_whole_is_refused():
    torch, world = pytest.importorskip("torch"), dpjax.init()
    torch.manual_seed(world.rank)
    with pytest.raises(ValueError, match="every process has read the same rows"):
        dpjax.shard_batches(torch.utils.data.DataLoader(range(20), 4, shuffle=True))
    share = range(world.rank, 20, world.size)
    train = dpjax.shard_batches(torch.utils.data.DataLoader(share, 4, shuffle=True))
    assert sorted(rows(train)) == list(range(20))
