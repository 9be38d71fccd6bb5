"""The plans that may make a step fit, from the fastest to the leanest."""

from collections.abc import Sequence

from dpjax._core.checks import MOST_MICRO_BATCHES
from dpjax._memory.recompute import LEVELS
from dpjax._step.options import Choice, Options, StateLayout

_TILES_IN_MEMORY = 24
"""How many tiles the memory would hold. A backward pass has about four of them at once."""


def ladders(
    options: Options, layouts: Sequence[tuple[StateLayout, bool]], rows: int
) -> list[list[Choice]]:
    """Ladders for the `layouts` in turn, and for a device with that many `rows`.

    Options that the user has set are the same in every plan.
    """
    tile = 1 << max(8, (options.memory // _TILES_IN_MEMORY).bit_length() - 1)
    cheap = [(False, False), (False, tile), (LEVELS[0], tile)]
    costly = [*((level, tile) for level in LEVELS[1:]), (LEVELS[-1], max(256, tile // 4))]
    found = []
    for layout, stays in layouts:
        rungs = cheap + costly if stays or len(layouts) == 1 else cheap
        ladder = [
            _unless_set(options, options.choice._replace(layout=layout), recompute=r, tile_bytes=t)
            for r, t in rungs
        ]
        found.append(list(dict.fromkeys(ladder)))
        found.append(accumulating(options, ladder[-1], rows) if len(rungs) > len(cheap) else [])
    return found


def rivals(options: Options, choice: Choice, first: StateLayout, rows: int) -> list[list[Choice]]:
    """Ladders with micro-batches in place of computing values again. Large ones cost little.

    They may do without a layout that `choice` needed, and keep the `first`.
    """
    tiled = _unless_set(options, choice, recompute=False)
    plain = _unless_set(options, tiled, tile_bytes=False)
    plans = (x._replace(layout=own) for x in (plain, tiled) for own in (first, choice.layout))
    found = (accumulating(options, plan, rows) for plan in dict.fromkeys(plans) if plan != choice)
    return list(filter(None, found))


def accumulating(options: Options, choice: Choice, rows: int) -> list[Choice]:
    """`choice` with about 2, 4, 8 and so on micro-batches, down to single rows."""
    if "accumulate" not in options.unset:
        return []
    most = min(rows, MOST_MICRO_BATCHES)
    doubled = (min(1 << n, most) for n in range(1, (most - 1).bit_length() + 1))
    # A number that divides the rows needs no padding.
    counts = (next((k for k in range(n, 2 * n) if rows % k == 0 and k <= most), n) for n in doubled)
    return [choice._replace(accumulate=count) for count in dict.fromkeys(counts)]


def _unless_set(options: Options, choice: Choice, **wanted: object) -> Choice:
    return choice._replace(**{name: x for name, x in wanted.items() if name in options.unset})  # type: ignore[arg-type]
