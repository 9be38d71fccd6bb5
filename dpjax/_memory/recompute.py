"""Putting `jax.checkpoint` around a loss's layers, so that the backward pass computes them again.

The body of a scan is a layer. Unrolled code is cut into *segments* where the fewest bytes cross.
The user's own checkpoints stay as they are, and so does all that must not run twice.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from dpjax._core.topology import AXIS
from dpjax._jaxpr.atoms import nbytes, variables
from dpjax._jaxpr.control_flow import Reports, bodies, rebuild
from dpjax._jaxpr.interpret import bind, evaluate, read
from dpjax._jaxpr.primitives import (
    RULES,
    Rule,
    Trait,
    foreign_primitives,
    has,
    is_collective,
    rule_of,
    with_nested,
)
from dpjax._jaxpr.programs import flattened
from dpjax._jaxpr.work import multiplications
from dpjax._memory.regions import pruned
from dpjax._memory.tiles import TILED
from dpjax._runtime.compat import has_side_effects, remat_params

LEVELS = "elementwise", "wide", "all"
"""What is computed again: all but the products, also the products that widen, or everything."""
_VIEWS = Trait.REARRANGES | Trait.IDENTITY


def _is_kept(level: str, keeps_totals: bool, primitive: Any, *operands: Any, **params: Any) -> bool:
    """The policy for `jax.checkpoint`."""
    traits = RULES.get(primitive.name, Rule()).traits
    if traits & Trait.REDUCES and AXIS in params.get("axes", ()):
        return keeps_totals  # A sum over devices is small, and slow to repeat.
    if level == "all":
        return False
    if primitive is lax.dot_general_p:
        (summed, _), (batch, _) = params["dimension_numbers"]
        left, right = (x.shape for x in operands)
        shared = math.prod(left[d] for d in batch)
        inner = math.prod(left[d] for d in summed)
        # The result has more entries than the larger operand if both sides exceed the inner length.
        widens = min(math.prod(left), math.prod(right)) > shared * inner**2
        # A batched product that widens makes attention's scores, which are never worth keeping.
        return not widens or (level == "elementwise" and not batch)
    return bool(traits & (Trait.PRODUCT | Trait.OPAQUE)) or params.get("name") == TILED


def run_recomputing(jaxpr: Any, args: Sequence[Any], level: str, weights: int) -> list[Any]:
    """Runs `jaxpr` with checkpoints of that `level`. Its first inputs are that many `weights`."""
    return _Recomputing(level).run(jaxpr, args, weights)


class _Recomputing:
    def __init__(self, level: str) -> None:
        self.level = level

    def run(self, jaxpr: Any, args: Sequence[Any], weights: int | None = None) -> list[Any]:
        """Runs the loss, or without `weights`, the body of one of its loops or branches."""
        program = flattened(jaxpr, lambda eqn: has(eqn, Trait.PLAIN_CALL), keep_lines=True)
        eqns = pruned(program).eqns
        work = list(map(multiplications, eqns))
        last_read = {v: i for i, eqn in enumerate(eqns) for v in variables(eqn.invars)}
        last_read |= dict.fromkeys(variables(program.outvars), len(eqns))
        values = dict(zip(program.invars, args, strict=True))
        by_rows = set(program.invars[weights or 0 :])
        for eqn in eqns:
            by_rows.update(() if by_rows.isdisjoint(variables(eqn.invars)) else eqn.outvars)

        def stays_outside(i: int) -> bool:
            # A stack of layers gets its checkpoints inside, and needs no second one around it.
            # Inside a layer, a loop that is only a part of it is computed again with the rest.
            share = 3 / 4 if weights is None else 1 / 8
            has_body = eqns[i].primitive in (lax.scan_p, lax.cond_p)
            return _must_not_repeat(eqns[i]) or (has_body and work[i] >= share * sum(work))

        for is_outside, group in itertools.groupby(range(len(eqns)), stays_outside):
            places = list(group)
            run = range(places[0], places[-1] + 1)
            if is_outside:
                evaluate(eqns[run.start : run.stop], values, self._inside)
                continue
            for segment in [run] if weights is None else _segments(eqns, run, last_read, by_rows):
                own = eqns[segment.start : segment.stop]
                results = [v for x in own for v in x.outvars if last_read.get(v, 0) >= segment.stop]
                # The backward pass starts with the loss's last segment, which may as well be kept.
                if weights is not None and segment.stop == len(eqns):
                    evaluate(own, values, bind)
                else:
                    found = self._checkpointed(own, values, results, weights is not None)
                    values.update(zip(results, found, strict=True))
        return read(values, program.outvars)

    def _checkpointed(
        self, eqns: Sequence[Any], values: dict[Any, Any], results: list[Any], is_unrolled: bool
    ) -> list[Any]:
        given = {v: values[v] for eqn in eqns for v in variables(eqn.invars) if v in values}

        def segment(*args: Any) -> list[Any]:
            own = dict(zip(given, args, strict=True))
            evaluate(eqns, own, bind)
            return read(own, results)

        # A maximum or a gathered row may be compared with the value that it came from, whose
        # last bit may change when it is computed again. So such a segment repeats all collectives.
        collectives = (own for eqn in eqns for own in with_nested(eqn) if is_collective(own))
        keeps_totals = all(rule_of(own).op == "sum" for own in collectives)
        policy = functools.partial(_is_kept, self.level, keeps_totals)
        # Outside a loop, XLA would merge the second computation with the first.
        return jax.checkpoint(segment, prevent_cse=is_unrolled, policy=policy)(*given.values())

    def _inside(self, eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        if eqn.primitive not in (lax.scan_p, lax.cond_p):
            return bind(eqn, args)

        def body(i: int, operands: list[Any], _: None) -> tuple[list[Any], Reports]:
            is_loop = eqn.primitive is lax.scan_p
            return self.run(bodies(eqn)[i], operands, None if is_loop else 0), {}

        return bind(eqn, [], lambda: rebuild(eqn, args, body)[0])


def _must_not_repeat(eqn: core.JaxprEqn) -> bool:
    """Whether the equation has effects, another library's rules, or a checkpoint of the user's."""
    if has_side_effects(eqn) or any(foreign_primitives(eqn)):
        return True
    return any(remat_params(own) or has(own, Trait.CALLBACK) for own in with_nested(eqn))


def _segments(
    eqns: Sequence[core.JaxprEqn], run: range, last_read: dict[Any, int], by_rows: set[Any]
) -> list[range]:
    """Cuts the `run` of equations so that what crosses cuts, plus the largest segment, is least."""
    made = [
        (i - run.start, min(last_read.get(v, i), run.stop - 1) - run.start, nbytes([v]))
        for i in run
        for v in eqns[i].outvars
        if v in by_rows
    ]
    crossing, inside = np.zeros(len(run) + 1), np.zeros(len(run) + 1)
    for first, last, size in made:
        crossing[first + 1 : last + 1] += size
        # The backward pass needs about every other value.
        inside[first + 1] += 0 if has(eqns[run.start + first], _VIEWS) else size / 2
    before = np.cumsum(inside)

    def peak(cuts: list[int]) -> float:
        number = np.searchsorted(cuts, range(len(run)), side="right")
        kept = sum(size for first, last, size in made if number[first] != number[last])
        return kept + max(np.diff(before[cuts]))

    cuts = min((_cheapest(crossing, before, x) for x in _limits(before[-1], max(inside))), key=peak)
    return [range(run.start + a, run.start + b) for a, b in itertools.pairwise(cuts)]


def _limits(total: float, least: float) -> Iterator[float]:
    yield total
    while (total := total / 1.4) > least:
        yield total


def _cheapest(crossing: np.ndarray, before: np.ndarray, limit: float) -> list[int]:
    """The cuts, with both ends, that the fewest bytes cross while no segment exceeds `limit`."""
    cost, previous = np.zeros(len(before)), np.zeros(len(before), int)
    for cut, start in enumerate(np.searchsorted(before, before - limit)):
        if cut:
            previous[cut] = (start := min(start, cut - 1)) + np.argmin(cost[start:cut])
            cost[cut] = cost[previous[cut]] + crossing[cut]
    cuts = [len(before) - 1]
    while cuts[-1]:
        cuts.append(int(previous[cuts[-1]]))
    return cuts[::-1]
