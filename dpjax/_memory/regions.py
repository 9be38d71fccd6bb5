"""Finding the code around a wide product that can run a few positions at a time.

A *region* starts at a product whose result is far wider than its operand, such as the logits or the
scores of attention, and ends where all values are narrow again. No pattern is matched. The rules of
its operations must show that positions along one axis do not meet.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from dpjax._core.placement import Split
from dpjax._jaxpr.atoms import nbytes, shape_of, size_of, variables
from dpjax._jaxpr.primitives import Trait, has
from dpjax._jaxpr.programs import Program, needed
from dpjax._memory.steps import (
    Body,
    Key,
    Step,
    lengths,
    operands_of,
    results_of,
    split_of,
    step_from,
    step_to,
)
from dpjax._runtime.compat import has_side_effects


class Region(NamedTuple):
    steps: list[Step]
    eqns: list[core.JaxprEqn]
    """The equations that it replaces. Its other steps repeat cheap ones, such as a mask's."""
    outvars: list[Any]
    """The values that the rest of the program reads."""

    @property
    def body(self) -> Body:
        made = dict(key for step in self.steps for key in results_of(step))
        read = (key for step in self.steps for key in operands_of(step) if variables(key[:1]))
        own = {key for step in self.steps for key in results_of(step)}
        inputs = [key for key in dict.fromkeys(read) if key not in own]
        return Body(inputs, self.steps, [(v, made[v]) for v in self.outvars])

    @property
    def invars(self) -> list[Any]:
        return [v for v, _ in self.body.inputs]

    @property
    def positions(self) -> int:
        return math.gcd(*lengths(self.steps))

    @property
    def widest(self) -> int:
        """The bytes of its largest value."""
        return max(nbytes([v]) for step in self.steps for v in step.eqn.outvars)

    @property
    def footprint(self) -> int:
        """The bytes to divide among tiles. A tile's backward pass holds all of its products."""
        products = (x.eqn.outvars[0] for x in self.steps if has(x.eqn, Trait.PRODUCT))
        return max(self.widest, nbytes(products) // 3)


def has_effects(eqn: Any) -> bool:
    return not isinstance(eqn, Region) and has_side_effects(eqn)


def pruned(program: Program) -> Program:
    """The program, which may hold regions, without what nothing needs."""
    return program._replace(eqns=needed(program.eqns, program.outvars, (), has_effects)[0])


class Finder:
    """Finds regions among `eqns`, in which those that were found before stand for their code."""

    def __init__(self, eqns: Sequence[Any], results: Sequence[Any], tile_bytes: int) -> None:
        self.eqns, self.tile_bytes = eqns, tile_bytes
        self.made_at = {v: i for i, eqn in enumerate(eqns) for v in eqn.outvars}
        self.readers: dict[Any, list[int]] = {v: [] for v in self.made_at}
        for i, atoms in enumerate([*(eqn.invars for eqn in eqns), results]):
            for v in variables(atoms):
                self.readers.setdefault(v, []).append(i)

    def regions(self, product: core.JaxprEqn) -> Iterator[Region]:
        """The product's region along each axis that has one."""
        (result,) = product.outvars
        for axis, length in enumerate(shape_of(result)):
            if length > 1 and (step := step_to(product, result, axis)):
                narrow = max(size_of(v) for v, split in operands_of(step) if split)

                def is_wide(v: Any, narrow: int = narrow) -> bool:
                    return size_of(v) > 2 * narrow and 16 * nbytes([v]) > self.tile_bytes

                if is_wide(result):
                    yield self._grown({self.made_at[result]: step}, is_wide)

    def _grown(self, roots: dict[int, Step], is_wide: Callable[[Any], bool]) -> Region:
        """The region of the `roots`, and of the other products whose wide results it meets."""
        own = self._following(roots, is_wide)
        steps: list[Step] = []
        made: set[Key] = set()
        more = dict(roots)

        def add(step: Step) -> None:
            for v, split in operands_of(step):
                if not (split and variables([v]) and is_wide(v)) or (v, split) in made:
                    continue
                eqn = self.eqns[self.made_at[v]] if v in self.made_at else None
                earlier = isinstance(eqn, core.JaxprEqn) and step_to(eqn, v, split.axis)
                # A product is too slow to repeat, and a custom rule must see its whole cotangent.
                if earlier and (has(earlier.eqn, Trait.PRODUCT) or earlier.bodies):
                    more.setdefault(self.made_at[v], earlier)
                elif earlier:
                    add(earlier)
            steps.append(step)
            made.update(results_of(step))

        for step in own.values():
            add(step)
        if len(more) > len(roots):
            return self._grown(more, is_wide)
        results = (v for step in own.values() for v in step.eqn.outvars)
        outvars = [v for v in results if any(i not in own for i in self.readers[v])]
        return Region(steps, [step.eqn for step in own.values()], outvars)

    def _following(self, roots: dict[int, Step], is_wide: Callable[[Any], bool]) -> dict[int, Step]:
        """The steps, by their places, from the `roots` to the last reader of a wide tile."""
        splits: dict[Any, Split] = {}
        later: set[Any] = set()  # What can be computed only when all tiles are done.
        steps, place, end = {}, min(roots), max(roots)
        while place <= min(end, len(self.eqns) - 1):
            eqn, step = self.eqns[place], roots.get(place)
            given = [split_of(splits, v) for v in eqn.invars]
            waits = not later.isdisjoint(variables(eqn.invars))
            if waits or any(given):
                can_follow = isinstance(eqn, core.JaxprEqn) and not waits
                step = step_from(eqn, given) if can_follow else None
                later.update(() if step else eqn.outvars)
            if step:
                steps[place] = step
                later.update(v for v, split in results_of(step) if not split)
                splits.update((v, split) for v, split in results_of(step) if split)
                wide = (v for v in eqn.outvars if v in splits and is_wide(v))
                end = max([end, *(i for v in wide for i in self.readers[v])])
            place += 1

        # Narrow work belongs to the region only if it leads back to wide values.
        kept, wanted = {}, set[Any]()
        for place, step in reversed(steps.items()):
            tiled = [v for v, _ in operands_of(step) + results_of(step) if split_of(splits, v)]
            if any(map(is_wide, tiled)) or wanted.intersection(step.eqn.outvars):
                kept[place] = step
                wanted.update(variables(step.eqn.invars))
        return dict(reversed(kept.items()))
