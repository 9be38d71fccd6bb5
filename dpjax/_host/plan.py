"""Plans the rounds that move payloads of different sizes between processes.

Each size of transfer is a compiled program, so payloads are cut into *chunks* of a few fixed sizes,
and the last is padded. A *round* moves one chunk. An all-gather moves a chunk of every process in
one round, but pads short payloads to the longest. So only a *common length* is all-gathered, the
one that costs least. The longer payloads' *rests* follow by one of two routes:

- Among few processes each is sent on its own, in *direct* rounds. That sends the fewest bytes, but
  takes a program for each size, source and hop.
- Among more, they are laid end to end and cut into *packed* rounds. Each process fills in its own
  bytes and zeros elsewhere, and an all-reduce merges them. That sends every byte twice, but one
  program serves all sources. A gather is then an all-gather that only the target keeps.

The plan is plain data, made from the sizes alone, so all processes make the same.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

FEW = 4
# A gather's direct rounds have one hop each, and save more: only the target receives.
_FEW_FOR_GATHER = 8
CHUNK = 1 << 22
_LARGE = 1 << 18  # Up to here, the sizes of chunks are powers of two.
_ROUND = 1 << 16  # A round costs each process as much time as receiving so many bytes.


class Round(NamedTuple):
    """Bytes [start, start + size) of one process, or of all when `source` is None."""

    source: int | None
    start: int
    size: int


class Piece(NamedTuple):
    """Bytes [start, start + size) of one process, which lie at `offset` in a chunk."""

    source: int
    start: int
    size: int
    offset: int


class Packed(NamedTuple):
    """A round whose chunk holds pieces of any processes. It has an equal block for each."""

    size: int
    pieces: list[Piece]


def slot_size(processes: int) -> int:
    """The size in bytes of a handshake's slot.

    Every process receives every slot, so more processes get smaller ones.
    """
    return min(2048, max(256, _power_below((1 << 18) // processes)))


class _Route(NamedTuple):
    """How the rests travel, as far as it matters to the plan."""

    byte_cost: float
    """The cost of one byte of a rest. A byte that is all-gathered costs 1."""
    payload_cost: int
    """The fixed cost of each payload that has a rest, in the same unit."""
    padding: float
    """The share of a length that may be padding, to save a round and a program."""
    free_padding: int
    """The bytes that may always be padding."""
    finest: int
    """Large chunks are multiples of a power of two divided by this. A payload that fits one chunk
    is received without a copy, but each size is a program."""


def plan_rounds(sizes: Sequence[int], to_all: bool) -> list[Round | Packed]:
    """All-gathers the length that the payloads have in common, then sends each one's rest."""
    processes = len(sizes)
    is_direct = processes <= (FEW if to_all else _FEW_FOR_GATHER)
    if is_direct:
        byte_cost = 1 if to_all else 1 / processes
        route = _Route(byte_cost, _ROUND, padding=0.04, free_padding=_LARGE // 2, finest=16)
    else:
        route = _Route(2, 0, padding=0.25, free_padding=_ROUND // processes, finest=1)
    # What an all-gather receives is not limited by the outbox, and may be larger.
    most = min(CHUNK, 4 * CHUNK // processes)
    common = _chunks(0, _common_length(sizes, route), route, processes, most)
    rounds: list[Round | Packed] = [Round(None, *chunk) for chunk in common]
    done = sum(chunk.size for chunk in rounds)
    if not is_direct:
        return rounds + _packed(sizes, done, route)
    for source, size in enumerate(sizes):
        rounds += [Round(source, *chunk) for chunk in _chunks(done, size, route, processes, CHUNK)]
    return rounds


def _common_length(sizes: Sequence[int], route: _Route) -> int:
    """The length to all-gather: zero or that of one payload, whichever costs least."""
    costs, rests = {}, sum(sizes)
    for longer, length in zip(range(len(sizes), -1, -1), [0, *sorted(sizes)], strict=True):
        rests -= length
        beyond = route.byte_cost * (rests - longer * length) + route.payload_cost * longer
        costs[length] = len(sizes) * length + beyond
    return min(costs, key=costs.__getitem__)


def _packed(sizes: Sequence[int], done: int, route: _Route) -> list[Packed]:
    """Rounds for what the payloads have after their first `done` bytes."""
    processes, rounds = len(sizes), []
    rests = deque((source, done) for source, size in enumerate(sizes) if size > done)
    total = sum(sizes[source] - done for source, _ in rests)
    for _, block in _chunks(0, -(-total // processes), route, processes, CHUNK // processes):
        chunk, filled = Packed(block * processes, []), 0
        while rests and filled < chunk.size:
            source, start = rests.popleft()
            size = min(sizes[source] - start, chunk.size - filled)
            chunk.pieces.append(Piece(source, start, size, filled))
            filled += size
            if start + size < sizes[source]:
                rests.appendleft((source, start + size))
        rounds.append(chunk)
    return rounds


def _chunks(
    start: int, stop: int, route: _Route, processes: int, most: int
) -> Iterator[tuple[int, int]]:
    """The (start, size) of chunks that cover the range. None is larger than `most`."""
    slack = max(route.padding * (stop - start), route.free_padding)
    least, most = slot_size(processes), _power_below(most)
    while (left := stop - start) > 0:
        power = max(least, 1 << (left - 1).bit_length())
        grain = power // route.finest if power > _LARGE else power
        size = -(-left // grain) * grain
        if size - left > slack and size > least:
            # Too much padding: round down, and leave the rest to another chunk.
            size -= min(grain, power // 2)
        yield start, min(size, most)
        start += min(size, most)


def _power_below(n: int) -> int:
    return 1 << max(0, n.bit_length() - 1)
