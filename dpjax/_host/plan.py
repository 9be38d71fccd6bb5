"""Plans the rounds that move payloads of different sizes between processes.

Each size of transfer is a compiled program, so payloads are cut into *chunks* of a few fixed sizes,
and the last is padded. A *round* moves one chunk. An all-gather moves a chunk of every process in
one round, but pads short payloads to the longest. So only the *common length*, up to which padding
wastes little, is all-gathered. The longer payloads' remainders follow in one of two ways:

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
# Among few, chunks have one of 39 sizes between these, which bounds the number of programs.
SMALLEST = 1 << 12
CHUNK = 1 << 22
_FINE = 1 << 18  # Up to here sizes are powers of two; above, there are eight to each doubling.
# The padding that is worth a saved round: a share of the payload, or this many bytes.
_SLACK = 0.04
_FREE = 1 << 16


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
    """Of the handshake. Every process receives every slot, so more processes get smaller ones."""
    return min(2048, max(256, _power_below((1 << 18) // processes)))


def plan_rounds(sizes: Sequence[int], to_all: bool) -> Sequence[Round | Packed]:
    """All-gathers the length that the payloads have in common, then sends each one's rest."""
    if len(sizes) <= (FEW if to_all else _FEW_FOR_GATHER):
        return _plan_direct(sizes, to_all)
    return _plan_packed(sizes)


def _plan_direct(sizes: Sequence[int], to_all: bool) -> list[Round]:
    common = _common_length(sizes) if to_all else 0
    rounds = [Round(None, *chunk) for chunk in _chunks(0, common)]
    done = sum(r.size for r in rounds)
    for source, size in enumerate(sizes):
        rounds += [Round(source, *chunk) for chunk in _chunks(done, size)]
    return rounds


def _plan_packed(sizes: Sequence[int]) -> list[Round | Packed]:
    processes = len(sizes)
    # Packed bytes travel twice, so padding is cheaper as long as over half of the payloads go on.
    common = sorted(sizes)[(processes - 1) // 2]
    rounds: list[Round | Packed] = []
    done = 0
    # What an all-gather receives is not limited by the outbox, and may be larger.
    for size in _blocks(common, processes, 4 * CHUNK):
        rounds.append(Round(None, done, size))
        done += size
    rests = deque((source, done) for source, size in enumerate(sizes) if size > done)
    total = sum(sizes[source] - done for source, _ in rests)
    for block in _blocks(-(-total // processes), processes, CHUNK):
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


def _blocks(length: int, processes: int, most_in_all: int) -> Iterator[int]:
    """Powers of two, of at most three sizes, that cover `length` bytes for each process."""
    slack = max(length // 4, _FREE // processes)
    least, most = slot_size(processes), _power_below(most_in_all // processes)
    while length > 0:
        size = max(least, 1 << (length - 1).bit_length())
        if size - length > slack and size > least:
            size //= 2  # Too much padding: round down, and leave the rest to another block.
        yield min(size, most)
        length -= min(size, most)


def _power_below(n: int) -> int:
    return 1 << max(0, n.bit_length() - 1)


def _common_length(sizes: Sequence[int]) -> int:
    """The longest payload up to which padding the shorter ones wastes little."""
    allowed = max(_SLACK * sum(sizes), _FREE * len(sizes))
    common = below = 0
    for shorter, size in enumerate(sorted(sizes)):
        if size * shorter - below > allowed:
            break
        common, below = size, below + size
    return common


def _chunks(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """The (start, size) of chunks that cover the range."""
    slack = max(_SLACK * (stop - start), _FREE)
    while (left := stop - start) > 0:
        power = max(SMALLEST, 1 << (left - 1).bit_length())
        grain = power // 16 if power > _FINE else power
        size = -(-left // grain) * grain
        if size - left > slack and power > _FINE:
            size -= grain  # Too much padding: round down, and leave the rest to another chunk.
        size = min(size, CHUNK)
        yield start, size
        start += size
