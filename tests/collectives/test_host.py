import collections
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dpjax
from benchmarks.gather.plans import programs
from dpjax import host
from dpjax._host import plan, wire
from dpjax._host.exchange import exchange
from tests.oracle import Compilations

everywhere, several = pytest.mark.everywhere, pytest.mark.several
RANK, SIZE = dpjax.init().rank, dpjax.init().size


def noise(seed, size):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


@everywhere
def test_the_world_is_the_one_that_jax_sees():
    world = dpjax.init()
    assert world is dpjax.init() and isinstance(world, dpjax.World)
    assert (world.rank, world.size) == (jax.process_index(), jax.process_count())
    assert world.is_main == (jax.process_index() == 0)
    assert world.device_count == jax.device_count()
    assert world.mesh.axis_names == (world.axis,) == ("data",)
    assert list(world.mesh.devices) == jax.devices()


@everywhere
@several
def test_a_barrier_waits_for_the_last_process(tmp_path):
    folder = host.broadcast_object(tmp_path)
    time.sleep(0.3 * (RANK == SIZE - 1))
    (folder / str(RANK)).touch()
    host.barrier()
    assert {path.name for path in folder.iterdir()} == {str(rank) for rank in range(SIZE)}


@everywhere
def test_lists_of_any_length():
    lists = [[], [1, 2], [3]] * SIZE
    gathered = host.all_gather(lists[RANK])
    assert [x.tolist() for x in gathered] == lists[:SIZE]
    assert SIZE == 1 or np.concatenate(gathered).dtype == np.int64


@everywhere
@pytest.mark.parametrize(
    "value",
    [
        np.array([2**40 + 5]),
        np.array([2**32 - 1], np.uint32),
        np.array([1 + 2**-50]),
        np.array([[True, False]]),
        np.array([1.5, 3], jnp.bfloat16),
        np.array(["é", "word"]),
        np.array(["2026-01-01"], "datetime64[D]"),
        np.arange(12).reshape(3, 4).T[::2],
        np.zeros((0, 3), np.int8),
        np.array(7),
    ],
)
def test_value_and_dtype_are_kept(value):
    gathered = host.all_gather(value)
    assert len(gathered) == SIZE
    for x in gathered:
        np.testing.assert_array_equal(x, value, strict=True)
        assert x.flags.writeable and not np.shares_memory(x, value)


@everywhere
@given(st.integers(0, 2**32 - 1))
def test_any_sizes(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([0, 1900, 2100, 70_000, 5_000_000], SIZE) + rng.integers(0, 5000, SIZE) * (
        seed % 2
    )
    root, own = seed % SIZE, noise(RANK, sizes[RANK])
    expected = [noise(rank, size).tobytes() for rank, size in enumerate(sizes)]
    assert [x.tobytes() for x in host.all_gather(own)] == expected
    assert host.gather_object(own.tobytes(), root) == (expected if root == RANK else None)
    assert host.broadcast_object([own, own[:99]], root)[0].tobytes() == expected[root]


@given(st.lists(st.integers(0, 10**4) | st.integers(0, 10**9), min_size=2, max_size=plan.FEW))
def test_the_plan_sends_every_byte_once_and_little_more(sizes):
    rounds = plan.plan_rounds(sizes, to_all=True)
    sent = 0
    for rank, size in enumerate(sizes):
        end = 0
        for chunk in (r for r in rounds if r.source in (None, rank)):
            assert chunk.start == end and chunk.size.bit_count() <= 4 and chunk.size <= plan.CHUNK
            end += chunk.size
        assert end >= size
        sent += end
    assert sent <= 1.09 * sum(sizes) + len(sizes) * 200_000


@pytest.fixture
def ran(monkeypatch):
    """The programs that the host collectives run."""
    found, program = [], wire._program
    monkeypatch.setattr(wire, "_program", lambda *key: found.append(key) or program(*key))
    return found


@everywhere
@several
@pytest.mark.parametrize("target", [None, 1])
def test_the_programs_that_run_are_those_that_the_benchmark_counts(ran, target):
    sizes = [100, 9000, 5_000_000, 70_001, 0, 300_000, 8000, 3, 50_000][:SIZE]
    payloads = exchange(lambda: ({}, [noise(RANK, sizes[RANK])]), target=target)
    assert ran == programs(sizes, target)
    expected = [noise(rank, size).tobytes() for rank, size in enumerate(sizes)]
    assert [x.tobytes() for x in payloads] == (expected if target in (None, RANK) else [])
    assert all(x.ctypes.data % 64 == 0 for x in payloads if x.size > 2048)


@everywhere
@several
def test_a_batch_takes_one_handshake_however_many_leaves_it_has(ran):
    """Each process has its own lengths, and its own order of keys."""
    names = np.random.default_rng(RANK).permutation(200).tolist()
    rows = collections.OrderedDict((f"leaf {i}", np.ones((1, 2))) for i in names)
    ragged = [("a", np.ones((1, 9 + RANK % 2, 3))), ("b", np.ones((1, 40 - RANK % 2)))]
    rows.update(ragged[:: 1 if RANK % 2 else -1])
    batches = list(dpjax.shard_batches([rows] * 3, pad={"a": 0, "b": 0}))
    # One more opens the pass, one finds that all loaders have ended, and one compares their rows.
    assert ran == programs([0] * SIZE) * (3 + 3)
    assert [batches[0].data[name].shape[1:] for name in "ab"] == [(16, 3), (64,)]
    ran.clear()
    list(dpjax.shard_batches([rows] * 5, pad={"a": 0, "b": 0}))
    assert ran == programs([0] * SIZE) * (5 + 3)


@everywhere
def test_device_arrays_arrive_as_host_arrays():
    obj = collections.OrderedDict(
        a=[jnp.full(5000, RANK)], key=jax.random.key(3), h=jnp.bfloat16(2)
    )
    for rank, got in enumerate(host.all_gather_object(obj)):
        assert type(got["a"][0]) is np.ndarray and got["a"][0].flags.writeable
        assert (got["a"][0] == rank).all() and got["key"].tolist() == [0, 3]
        assert got["h"].dtype == jnp.bfloat16


@everywhere
def test_reduce_dict_matches_by_key():
    values = [{"a": 1, "b": 10}, {"b": 30, "a": 3}, {"b": 20, "a": 2}][min(RANK, 2)]
    assert host.reduce_dict(values) == ({"a": 2, "b": 20} if SIZE > 1 else values)
    values = {0: 2**58 + RANK, "n": {"x": jnp.full(2, 256 if RANK else 1, jnp.bfloat16)}}
    total = host.reduce_dict(values, "sum")
    assert total[0] == SIZE * 2**58 + sum(range(SIZE))
    assert total["n"]["x"].tolist() == [256 * (SIZE - 1) + 1] * 2
    assert host.reduce_dict({"r": RANK}, "max") == {"r": SIZE - 1}


@everywhere
def test_reduce_dict_never_wraps_or_rounds_integers():
    large = 2**62 + 1
    assert host.reduce_dict({"n": large}, "sum") == {"n": SIZE * large}
    assert host.reduce_dict({"n": -large}, "prod") == {"n": (-large) ** SIZE}
    mixed = np.array([large], np.uint64) if RANK == 0 else np.array([-large + 2 * RANK])
    everyone = [large, *(-large + 2 * rank for rank in range(1, SIZE))]
    for op, expected in {"sum": sum, "max": max, "mean": lambda x: sum(x) / SIZE}.items():
        assert host.reduce_dict({"n": mixed[0]}, op) == {"n": expected(everyone)}
    assert host.reduce_dict({"n": mixed}, "min")["n"].tolist() == [min(everyone)]
    if SIZE > 1:
        with pytest.raises(ValueError, match=r"the sum of values\['n'\] does not fit 64 bits"):
            host.reduce_dict({"n": np.array([1, -large])}, "sum")


@everywhere
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: host.all_gather([{}]), "all_gather_object"),
        (lambda: host.gather_object(1, root=SIZE), f"root={SIZE} is not a rank"),
        (lambda: host.broadcast_object(1, root=-1), "root=-1"),
        (lambda: host.reduce_dict({"a": "text"}), r"values\['a'\] is 'text'"),
        (lambda: host.reduce_dict({}, "median"), "op='median'"),
        (lambda: host.all_gather_object(lambda: 0), "cannot be pickled"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@everywhere
@several
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda odd: host.barrier() if odd else host.all_gather(1),
            "call: all_gather on .*; barrier",
        ),
        (lambda odd: host.all_gather(np.ones(9999, "f4" if odd else "i4")), "dtype: .*; float32"),
        (lambda odd: host.all_gather(np.ones((2, 3 + odd))), r"trailing shape: .*; \(4,\)"),
        (lambda odd: host.reduce_dict({"b" if odd else "a": 1}), r"(?s)\['a'\]: .*absent.*\['b'\]"),
        (lambda odd: host.reduce_dict({}, "sum" if odd else "max"), "op: max on .*; sum"),
        (lambda odd: host.broadcast_object(0, root=int(odd)), "root: 0 on .*; 1"),
        (lambda odd: host.gather_object((x for x in "a") if odd else 0), "cannot be pickled"),
    ],
)
def test_disagreement_is_the_same_error_everywhere(call, message):
    with pytest.raises((TypeError, ValueError), match=message) as error:
        call(RANK == 1)
    assert "on rank 1" in str(error.value)
    assert len(set(host.all_gather_object(repr(error.value)))) == 1


@everywhere
@several
def test_memory_and_programs_are_bounded():
    big = noise(0, 40_000_000 if RANK == 0 else 10)
    tracemalloc.start()
    host.gather_object(big, root=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * plan.CHUNK + 40_000_000 * (RANK == 1)
    wire._program.cache_clear()
    with Compilations() as compilations:
        for size in range(0, 300_000, 3001):
            host.all_gather(big[:size])
    assert 0 < compilations.count <= 20


@everywhere
def test_host_collectives_between_running_steps():
    fn = dpjax.value_and_grad(lambda w, x: jnp.tanh(x @ w).sum(1))
    w, batch = fn(np.eye(200), dpjax.shard(np.ones((64, 200))))[1], dpjax.shard(np.ones((64, 200)))
    for i in range(30):
        w = fn(w, batch)[1]
        assert host.all_gather_object((i, RANK)) == [(i, rank) for rank in range(SIZE)]


@everywhere
def test_inside_a_loss_and_with_jit_disabled():
    wire._program.cache_clear()
    fn = dpjax.value_and_grad(lambda w, x: w * x * host.broadcast_object(np.ones(5000)).sum())
    assert fn(1.0, np.ones(4))[1] == 5000
    with jax.disable_jit():
        assert host.broadcast_object(np.arange(9000) + RANK)[-1] == 8999
    wire._program.cache_clear()
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("mine",))):
        assert host.broadcast_object(np.arange(9000) + RANK)[-1] == 8999


@everywhere
def test_an_empty_array_fits_any_and_a_mask_is_not_dropped():
    rows = [[1, 2]] if RANK == 0 else []
    np.testing.assert_array_equal(
        np.concatenate(host.all_gather(np.array(rows))), np.array([[1, 2]]), strict=True
    )
    with pytest.raises(TypeError, match="mask.*all_gather_object"):
        host.all_gather(np.ma.masked_invalid([1, np.nan]))
