"""The host collectives of large jobs: their plans, their programs, and what those send."""

import math
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh

from benchmarks.gather.plans import programs, traffic
from dpjax._host import plan, wire
from tests.jobs import ROOT, finish, start


@st.composite
def payloads(draw, processes, most=10**7):
    """Sizes of any scale and skew, of which any share are zero."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))
    count = draw(processes)
    sizes = most ** rng.uniform(0.3, 1) * rng.random(count) ** rng.choice([0, 0.1, 1, 8])
    return (sizes * (rng.random(count) < rng.choice([0.02, 0.5, 1, 1]))).astype(int).tolist()


MANY = st.integers(9, 70) | st.sampled_from([1000, 1024, 1025, 5000])


@settings(max_examples=40)
@given(payloads(st.integers(5, 70) | st.just(1024), most=10**5) | payloads(st.integers(5, 7)))
def test_every_byte_arrives(sizes):
    rng = np.random.default_rng(0)
    sent = [rng.integers(1, 256, size, np.uint8) for size in sizes]
    received = [np.zeros_like(x) for x in sent]
    for chunk in plan.plan_rounds(sizes, to_all=True):
        assert chunk.size <= plan.CHUNK
        if isinstance(chunk, plan.Round):
            assert chunk.source is None
            for x, y in zip(sent, received, strict=True):
                y[chunk.start :][: chunk.size] += x[chunk.start :][: chunk.size]
            continue
        assert chunk.size % len(sizes) == 0
        merged = np.zeros(chunk.size, np.uint8)
        for source, begin, size, offset in chunk.pieces:
            merged[offset : offset + size] |= sent[source][begin : begin + size]
        for source, begin, size, offset in chunk.pieces:
            received[source][begin : begin + size] += merged[offset : offset + size]
    assert all(map(np.array_equal, received, sent))


@settings(max_examples=40)
@given(payloads(MANY, most=10**6) | payloads(st.integers(9, 70), most=10**8), st.booleans())
def test_a_call_takes_a_handful_of_programs_and_bounded_padding(sizes, to_all):
    run = programs(sizes, target=None if to_all else len(sizes) // 3)
    assert len(set(run)) <= 7
    each = sum(size * (len(sizes) if route == "all-gather" else 2) for size, route in run)
    assert each <= 2.5 * sum(sizes) + 200_000 + 4 * len(sizes) * plan.slot_size(len(sizes))


@settings(max_examples=100)
@given(payloads(st.integers(2, 8), most=10**8), st.sampled_from([None, 0, 1]))
def test_a_call_in_a_small_job_takes_at_most_40_programs(sizes, target):
    assert len(set(programs(sizes, target))) <= 40


@pytest.mark.parametrize(("processes", "most"), [(1024, 12), (9, 18), (64, 14), (3000, 8)])
def test_a_whole_run_takes_few_programs_whatever_the_roots(processes, most):
    rng, seen = np.random.default_rng(0), set()
    for scale in np.geomspace(100, 10**8 / processes, 40):
        root = int(rng.integers(processes))
        sizes = (scale * rng.random(processes)).astype(int)
        alone = np.where(np.arange(processes) == root, sizes.sum(), 0)
        seen.update(programs(sizes.tolist()), programs(sizes.tolist(), root))
        seen.update(programs(alone.tolist()))
    assert len(seen) <= most


@pytest.mark.parametrize(
    ("sizes", "rounds"),
    [
        (
            [10_240_200, 25_800, 25_800, 25_800],
            [(None, 0, 32768), (0, 32768, 4194304), (0, 4227072, 4194304), (0, 8421376, 1835008)],
        ),
        ([2_579_400] * 4, [(None, 0, 2621440)]),
    ],
)
def test_four_processes_send_each_byte_once(sizes, rounds):
    assert plan.plan_rounds(sizes, to_all=True) == rounds


@pytest.mark.parametrize("processes", [1024, 5, 8, 64, 1000])
def test_messages_grow_as_n_log_n(processes):
    """For a batch's offers, with 22 padded axes, and for the row that an ended loader borrows."""
    hops = math.ceil(math.log2(processes))
    ((slot, route),) = programs([8 * (2 + 22)] * processes)
    assert traffic(processes, slot, route) == (processes * hops, processes * (processes - 1) * slot)
    run = programs([0] * (processes - 1) + [20_000])
    assert sum(traffic(processes, *program)[0] for program in run) == 3 * processes * hops


def check_programs(processes, block=24):
    mesh = Mesh(jax.devices()[:processes], ("data",))
    assert mesh.size == processes

    def run(route, x):
        placed = jax.device_put(x.ravel(), jax.NamedSharding(mesh, jax.P("data")))
        out = wire.lower(mesh, x.shape[1], route).compile()(placed)
        return np.asarray(out).reshape(processes, -1)

    rng = np.random.default_rng(0)
    x = rng.integers(256, size=(processes, block), dtype=np.uint8)
    assert (run("all-gather", x) == x.ravel()).all()
    merged = rng.integers(1, 256, size=processes * block, dtype=np.uint8)
    owner = rng.integers(processes, size=merged.size)
    assert (run("all-reduce", merged * (owner == np.arange(processes)[:, None])) == merged).all()


@pytest.mark.parametrize("processes", [7, 5, 6, 8])
def test_the_programs_on_virtual_devices(processes):
    check_programs(processes)


@pytest.mark.thorough
def test_the_programs_on_many_virtual_devices():
    code = f"from {__name__} import check_programs as c; [c(n) for n in (13, 64, 100, 1024)]"
    status, output = finish(start(sys.executable, "-c", code, cwd=ROOT, JAX_NUM_CPU_DEVICES="1024"))
    assert status == 0, output
