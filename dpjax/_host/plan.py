"""Which pieces of whose bytes travel when. Plain data, from the sizes alone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

# Pieces have one of 39 sizes between these, which bounds the number of compiled programs.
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
    most = max(SMALLEST, 1 << (CHUNK * 4 // len(sizes)).bit_length() - 1)
    rounds = [Round(None, *piece) for piece in _pieces(0, common, min(CHUNK, most))]
    done = sum(r.size for r in rounds)
    for source, size in enumerate(sizes):
        rounds += [Round(source, *piece) for piece in _pieces(done, size, CHUNK)]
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


def _pieces(start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    slack = max(_SLACK * (stop - start), _FREE)
    while (left := stop - start) > 0:
        power = max(SMALLEST, 1 << (left - 1).bit_length())
        grain = power // 16 if power > _FINE else power
        size = -(-left // grain) * grain
        if size - left > slack and power > _FINE:
            size -= grain
        size = min(size, most)
        yield start, size
        start += size
