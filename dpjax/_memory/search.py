"""Finding the fastest plan that fits, with few compiles.

Plans come in *ladders*, in which each is slower and needs less memory than the one before. A trace
gives a rough estimate of a plan's memory, and a compile gives the truth. Each compile also corrects
the estimates of the plans that have not been compiled.
"""

import bisect
import math
from collections.abc import Hashable, Sequence
from typing import Protocol, TypeVar

Plan = TypeVar("Plan", bound=Hashable)
MOST_COMPILES = 4
_OVERESTIMATE = 4
"""The most by which an estimate of temporary memory is taken to be too high."""
_MARGINS = 0.9, 0.97, 1.05, 1.25
"""The estimates' factor at each compile, while no plan has fitted. The last should not fail."""


class Plans(Protocol[Plan]):
    def stored(self, plan: Plan) -> int:
        """The bytes of the arguments, which takes no trace."""

    def temporary(self, plan: Plan) -> float:
        """The estimated bytes of all else, or infinity if the loss refuses the plan."""

    def peak(self, plan: Plan) -> float:
        """The bytes that the compiled program needs."""

    def seconds(self, plan: Plan) -> float:
        """The compiled program's modelled time."""

    def rivals(self, plan: Plan) -> Sequence[Sequence[Plan]]:
        """Ladders that save memory in another way than `plan`, and may be faster."""


def fastest_that_fits(plans: Plans[Plan], ladders: Sequence[Sequence[Plan]], limit: int) -> Plan:
    """The first plan that fits or a faster rival, or if none fits, the one that needs the least."""
    order = [plan for ladder in ladders for plan in ladder]
    peaks: dict[Plan, float] = {}

    def expected(plan: Plan, margin: float) -> float:
        if plans.stored(plan) > limit:
            return math.inf
        # The estimate errs alike for plans that are alike.
        known = [x for x in peaks if math.isfinite(peaks[x]) and plans.temporary(x)]
        own, ratio = plans.temporary(plan), 1.0
        if known:
            like = min(known, key=lambda x: abs(plans.temporary(x) - own))
            ratio = max(0, peaks[like] - plans.stored(like)) / plans.temporary(like)
        return plans.stored(plan) + (margin * ratio * own if math.isfinite(own) else own)

    def first_expected(ladders: Sequence[Sequence[Plan]], margin: float) -> Plan | None:
        def may_fit(plan: Plan) -> bool:
            return expected(plan, margin) <= limit

        own = next((ladder for ladder in ladders if ladder and may_fit(ladder[-1])), None)
        return own[bisect.bisect(own, False, key=may_fit)] if own else None

    def between(start: int, stop: int, margin: float) -> Plan | None:
        window = set(order[start:stop])
        return first_expected([[x for x in ladder if x in window] for ladder in ladders], margin)

    def is_allowed(plan: Plan) -> bool:
        return math.isfinite(plans.temporary(plan))

    def fits(plan: Plan) -> bool:
        peaks[plan] = plans.peak(plan)
        return peaks[plan] <= limit

    if expected(order[0], 1 / _OVERESTIMATE) <= limit and fits(order[0]):
        return order[0]

    # The plans before `start` need too much. Go on until one fits.
    start, best = len(peaks), None
    while best is None:
        margin = _MARGINS[min(len(peaks), MOST_COMPILES - 1)]
        if (plan := between(start, len(order), margin)) is None:
            # Micro-batches need room for their sum, so the last ladder may not end leanest.
            ends = [x for x in [own[-1] for own in ladders if own][-2:] if is_allowed(x)]
            if (best := next(filter(fits, ends or order[:1]), None)) is None:
                return min(ends or order[:1], key=peaks.__getitem__)
        elif fits(plan):
            best = plan
        else:
            start = order.index(plan) + 1

    # Spend the other compiles on faster plans that the corrected estimates allow.
    compiles = MOST_COMPILES - bool(plans.rivals(best))
    while len(peaks) < compiles and (plan := between(start, order.index(best), _MARGINS[1])):
        if fits(plan):
            best = plan
        else:
            start = order.index(plan) + 1

    while len(peaks) < MOST_COMPILES:
        untried = [[x for x in ladder if x not in peaks] for ladder in plans.rivals(best)]
        if (rival := first_expected(untried, _MARGINS[2])) is None:
            break
        if fits(rival):
            return min(best, rival, key=plans.seconds)
    return best
