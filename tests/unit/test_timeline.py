"""The timeline on hand-made schedules, whose times can be worked out on paper."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpjax._inspect.hlo import collectives_of, parse
from dpjax._inspect.timeline import play

# In microseconds, on 2 GPUs that send 1 GB/s.
PRODUCT = 2 + 2 * 3000**3 / 600e6  # 92
ALL_REDUCE = 20 + 200
INPUTS = """
  %x = bf16[3000,3000]{1,0} parameter(0)
  %g = f32[50000]{0} parameter(1)
"""


def product(name):
    return f"  %{name} = bf16[3000,3000]{{1,0}} dot(%x, %x), lhs_contracting_dims={{1}}\n"


def start(name, attributes=""):
    return f"  %{name} = f32[50000]{{0}} all-reduce-start(%g), to_apply=%add{attributes}\n"


def done(name):
    return f"  %{name}.done = f32[50000]{{0}} all-reduce-done(%{name})\n"


def computation(name, *lines):
    return f"{name} (x: bf16[]) -> f32[] {{{INPUTS}{''.join(lines)}}}\n"


def played(*lines, before="", devices=2):
    return play(parse(before + computation("ENTRY %main", *lines)), devices, 1e9)


def assert_times(timeline, step, exposed):
    assert (1e6 * timeline.step, 1e6 * timeline.exposed) == pytest.approx((step, exposed))


@given(st.integers(0, 5))
def test_only_the_time_beside_a_collective_is_hidden(count):
    timeline = played(start("a"), *(product(f"m{i}") for i in range(count)), done("a"))
    assert_times(timeline, max(ALL_REDUCE, count * PRODUCT), max(0, ALL_REDUCE - count * PRODUCT))
    assert timeline.hidden == pytest.approx(min(1, count * PRODUCT / ALL_REDUCE))
    assert timeline.sent_bytes == 200_000


def test_collectives_queue_and_each_wait_is_charged_to_its_own():
    timeline = played(start("a"), start("b"), product("m"), done("a"), product("n"), done("b"))
    assert_times(timeline, 2 * ALL_REDUCE, 2 * (ALL_REDUCE - PRODUCT))
    assert timeline.waits == pytest.approx(dict.fromkeys("ab", (ALL_REDUCE - PRODUCT) / 1e6))


def test_a_wait_is_charged_to_what_holds_the_link():
    timeline = played(start("a"), "  %b = f32[] all-reduce()\n", done("a"))
    assert timeline.waits == pytest.approx({"a": ALL_REDUCE / 1e6, "b": 20.004 / 1e6})


@pytest.mark.parametrize(
    "lines",
    [
        ["  %a = f32[50000]{0} all-reduce(%g), to_apply=%add\n", product("m")],
        [start("a", ', backend_config={"is_sync":true}'), product("m"), done("a")],
    ],
)
def test_a_blocking_collective_hides_nothing(lines):
    assert_times(played(*lines), ALL_REDUCE + PRODUCT, ALL_REDUCE)


def test_a_wrapped_collective_overlaps():
    wrapped = computation("%wrapped", "  ROOT %sum = f32[50000]{0} all-reduce(%g)\n")
    lines = [
        "  %a = ((f32[50000]), f32[50000]) async-start(%g), calls=%wrapped\n",
        product("m"),
        "  %b = f32[50000]{0} async-done(%a)\n",
    ]
    assert_times(played(*lines, before=wrapped), ALL_REDUCE, ALL_REDUCE - PRODUCT)


def loop(name, body, trips):
    known = f', backend_config={{"known_trip_count":{{"n":"{trips}"}}}}' * bool(trips)
    return f"  %{name} = (f32[]) while(%g), condition=%test, body=%{body}{known}\n"


@pytest.mark.parametrize("trips", [3, 1, 1000])
def test_loops_count_by_their_lengths(trips):
    bodies = computation("%inner", start("a"), product("m"), done("a"))
    bodies += computation("%outer", loop("w", "inner", trips), product("n"))
    timeline = played(loop("v", "outer", 2), before=bodies)
    assert_times(timeline, 2 * (trips * ALL_REDUCE + PRODUCT), 2 * trips * (ALL_REDUCE - PRODUCT))
    assert timeline.sent_bytes == 2 * trips * 200_000 and not timeline.open_loops
    (found,) = collectives_of(parse(bodies + computation("ENTRY %main", loop("v", "outer", 2))))
    assert found.times == 2 * trips


def test_a_loop_hides_a_collective_that_started_before_it():
    body = computation("%body", product("m"))
    assert_times(played(start("a"), loop("w", "body", 5), done("a"), before=body), 5 * PRODUCT, 0)


def test_a_loop_of_unknown_length_is_named_and_counts_once():
    timeline = played(loop("w", "body", None), before=computation("%body", product("m")))
    assert_times(timeline, PRODUCT, 0)
    assert timeline.open_loops == {"w"}


def test_a_conditional_takes_its_longest_branch():
    branches = computation("%short", product("m")) + computation(
        "%long", product("n"), product("o")
    )
    line = "  %c = f32[] conditional(%g, %g, %g), branch_computations={%short, %long}\n"
    assert_times(played(line, before=branches), 2 * PRODUCT, 0)


@pytest.mark.parametrize(
    ("line", "sent"),
    [
        ("f32[50000] all-reduce(%g)", 2 * 7 / 8),
        ("f32[50000] all-reduce(%g), replica_groups={{0,1},{2,3},{4,5},{6,7}}", 1),
        ("f32[12500] reduce-scatter(%g), replica_groups=[2,4]<=[8]", 3 / 4),
        ("f32[100000] all-gather(%g), replica_groups=mesh['a'=4,'b'=2] {'b'}", 1),
        ("f32[50000] all-to-all(%g)", 7 / 8),
        ("f32[50000] collective-permute(%g)", 1),
    ],
)
def test_the_bytes_that_one_gpu_sends(line, sent):
    assert played(f"  %a = {line}\n", devices=8).sent_bytes == sent * 200_000


@pytest.mark.parametrize(
    ("line", "microseconds"),
    [
        ("bf16[3000,3000] add(%x, %x)", 3 * 18 / 2.6),
        ("bf16[1,3000] dynamic-slice(%x)", 2 * 0.006 / 2.6),
        ("bf16[9000000] bitcast(%x)", -2),  # No kernel, and so no launch.
    ],
)
def test_other_kernels_take_the_time_of_their_memory_traffic(line, microseconds):
    assert_times(played(f"  %a = {line}\n"), 2 + microseconds, 0)
