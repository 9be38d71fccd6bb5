"""Whether a script's own count of epochs had moved on when it saved.

A save after the last batch of a loop can be resumed in two ways. If the script's count still names
that loop, the loop must be empty when it runs again. If the count has moved on, the next loop must
be whole. dpjax does not see the count, so it goes by what it does see: the integers in `extra`, and
the step.
"""

import numbers
from collections.abc import Mapping
from typing import Any

from dpjax._data.positions import Loop, Position

Counts = dict[str, int]


def counts_in(extra: Any, path: str = "") -> Counts:
    """The integers in `extra` and its dicts, by path."""
    if isinstance(extra, Mapping):
        parts = (counts_in(x, f"{path}/{key}") for key, x in extra.items())
        return {name: count for part in parts for name, count in part.items()}
    is_integer = isinstance(extra, numbers.Integral) and not isinstance(extra, bool)
    return {path: int(extra)} if is_integer else {}


def has_moved_on(loop: Loop, position: Position, counts: Counts, loops_by_step: int) -> bool:
    """Whether the script's count of epochs has moved past `loop`, the loop of `position`.

    `counts` are the integers in `extra` now.

    `loops_by_step` is the number of whole loops that the state's step accounts for.
    """

    def has_grown(name: str) -> bool:
        before = loop.counts.get(name)
        return counts[name] in (0, 1) if before is None else counts[name] == before + 1

    if loop.is_over and any(map(has_grown, counts)):
        return True
    loops = min(loops_by_step, position.first_epoch // max(1, position.epochs) + 1)
    may_be_counted = any(count in (loops - 1, loops) for count in counts.values())
    # With no count in `extra`, a script of several loops computes it from the step, and a script
    # of one loop has finished.
    return loops > 1 and position.epochs == 1 and not may_be_counted
