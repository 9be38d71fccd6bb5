"""Plans the rounds that move payloads of different sizes between processes.

Each size of transfer is a compiled program, so payloads are cut into *chunks* of a few fixed sizes,
and the last is padded. A *round* moves one chunk. An all-gather moves a chunk of every process in
one round, but pads short payloads to the longest. So only the *common length*, up to which padding
wastes little, is all-gathered, and each longer payload's remainder is sent on its own.

The plan is plain data, made from the sizes alone, so all processes make the same.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

# Chunks have one of 39 sizes between these, which bounds the number of compiled programs.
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


def plan_rounds(sizes: Sequence[int], to_all: bool) -> list[Round]:
    """All-gathers the length that the payloads have in common, then sends each one's rest."""
    common = _common_length(sizes) if to_all else 0
    # An all-gather receives a chunk from every process, so more processes get smaller chunks.
    most = max(SMALLEST, 1 << (CHUNK * 4 // len(sizes)).bit_length() - 1)
    rounds = [Round(None, *chunk) for chunk in _chunks(0, common, min(CHUNK, most))]
    done = sum(r.size for r in rounds)
    for source, size in enumerate(sizes):
        rounds += [Round(source, *chunk) for chunk in _chunks(done, size, CHUNK)]
    return rounds


def _common_length(sizes: Sequence[int]) -> int:
    """The longest payload up to which padding the shorter ones wastes little."""
    allowed = max(_SLACK * sum(sizes), _FREE * len(sizes))
    common = below = 0
    for shorter, size in enumerate(sorted(sizes)):
        if size * shorter - below > allowed:
            break
        common, below = size, below + size
    return common


def _chunks(start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    """The (start, size) of chunks that cover the range, each of at most `most` bytes."""
    slack = max(_SLACK * (stop - start), _FREE)
    while (left := stop - start) > 0:
        power = max(SMALLEST, 1 << (left - 1).bit_length())
        grain = power // 16 if power > _FINE else power
        size = -(-left // grain) * grain
        if size - left > slack and power > _FINE:
            size -= grain  # Too much padding: round down, and leave the rest to another chunk.
        size = min(size, most)
        yield start, size
        start += size
