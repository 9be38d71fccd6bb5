"""The timeline on hand-made schedules, whose times can be worked out on paper."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpjax._core.cards import CARDS, card_named
from dpjax._inspect.hlo import collectives_of, groups_of, parse
from dpjax._inspect.links import Cluster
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


def played(*lines, before="", devices=2, per_host=None, bandwidth=1e9, card="H100"):
    cluster = Cluster(CARDS[card], devices, per_host or devices, bandwidth)
    return play(parse(before + computation("ENTRY %main", *lines)), cluster)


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
    assert timeline.most_in_flight == 2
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
        ("f32[50000] collective-permute(%g), source_target_pairs={{0,1}}", 1),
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


WITHIN, ACROSS = "replica_groups=[4,4]<=[16]", "replica_groups=[4,4]<=[4,4]T(1,0)"


@pytest.mark.parametrize(
    ("line", "leaving"),
    [
        ("f32[50000] all-reduce(%g)", 2 * 15 / 16),
        (f"f32[50000] all-reduce(%g), {WITHIN}", 0),
        (f"f32[50000] all-reduce(%g), {ACROSS}", 4 * 2 * 3 / 4),
        ("f32[6250] reduce-scatter(%g), replica_groups=[2,8]<=[16]", 7 / 8),
        ("f32[50000] all-to-all(%g)", 4 * 12 / 16),
        (f"f32[50000] all-to-all(%g), {ACROSS}", 4 * 3 / 4),
        ("f32[50000] collective-permute(%g), source_target_pairs={{0,4},{1,9},{2,3},{4,0}}", 2),
    ],
)
def test_a_hosts_gpus_share_its_network(line, leaving):
    timeline = played(f"  %a = {line}\n", devices=16, per_host=4)
    assert timeline.host_bytes == leaving * 200_000
    assert 1e6 * timeline.step == pytest.approx(20 + 200 * leaving if leaving else 11.4, abs=0.2)


@pytest.mark.parametrize(
    ("groups", "first"),
    [
        ("{{0,5},{1,4}}", [0, 5]),
        ("[2,4]<=[4,2]T(1,0)", [0, 2, 4, 6]),
        ("mesh['a'=4,'b'=2] {'a'}", [0, 2, 4, 6]),
        ("mesh['a'=2,'b'=2,'c'=2] {'a','c'}", [0, 1, 4, 5]),
        ("mesh['a'=8] {'a':(2)2}", [0, 2]),
        ("mesh['a'=4,'b'=2], device_ids=([2,4]T(1,0)) {'b'}", [0, 4]),
        ("{}", list(range(8))),
    ],
)
def test_each_notation_of_groups_is_read(groups, first):
    line = f"  %a = f32[50000] all-reduce(%g), replica_groups={groups}, to_apply=%add\n"
    op = parse(computation("ENTRY %main", line))["ENTRY"][-1]
    assert groups_of(op, 8)[0].tolist() == first


@pytest.mark.parametrize(
    ("card", "bus"), [("H100", 362), ("A100", 197), ("B200", 422), ("RTX PRO 6000", 24)]
)
def test_within_a_host_a_collective_takes_what_nvidia_measured(card, bus):
    lines = "  %y = f32[16777216] parameter(2)\n", "  %a = f32[16777216] all-reduce(%y)\n"
    timeline = played(*lines, devices=8, bandwidth=None, card=card)
    assert round(timeline.sent_bytes / timeline.step / 1e9) == bus
    # A fast network does not make it any quicker.
    assert played(*lines, devices=16, per_host=8, bandwidth=1e15, card=card).step > timeline.step


def test_a_card_is_found_as_people_type_it():
    assert card_named(" h100").name == "H100" and card_named("PCIe") is card_named("rtx-pro-6000")
    for name in ("V100", None):
        with pytest.raises(ValueError, match='Pass one of "H100", "A100"'):
            card_named(name)


@pytest.mark.parametrize(("bound", "trips"), [("%n", 3), ("%ten", 4), ("%other", None)])
def test_a_loop_that_lost_its_note_is_counted_by_its_condition(bound, trips):
    state = """
  %s = (s32[], s32[], s32[]) parameter(2)
  %i = s32[] get-tuple-element(%s), index=0
  %n = s32[] get-tuple-element(%s), index=1
  %other = s32[] get-tuple-element(%s), index=2
  %ten = s32[] constant(10)
  %two = s32[] constant(2)
"""
    text = computation("%test", state, f"  ROOT %c = pred[] compare(%i, {bound}), direction=LT\n")
    body = "  %j = s32[] add(%i, %two)\n  ROOT %t = (s32[], s32[], s32[]) tuple(%j, %n, %j)\n"
    first = "  %eight = s32[] constant(8)\n  %t = (s32[]) tuple(%two, %eight, %eight)\n"
    line = "  %w = (s32[]) while(%t), condition=%test, body=%body\n"
    text += computation("%body", state, body) + computation("ENTRY %main", state, first, line)
    assert parse(text)["ENTRY"][-1].trips == trips
