"""Wording that the launcher and the workers share."""

from collections.abc import Sequence


def name_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if ranks[8:] else "")
    return f"ranks {shown}" if ranks[1:] else f"rank {shown}"
