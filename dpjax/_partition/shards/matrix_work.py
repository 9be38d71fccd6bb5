"""Finding an optimizer's work on whole matrices, such as Muon's iterations or Shampoo's roots.

A *region* is a connected part of the trace, from its first matrix product or factorisation to its
last. Usually each parameter has one. The regions of one *level* do not depend on each other, so
different devices can run them. A value that several regions share in, such as a global norm,
separates one level from the next.
"""

import collections
import dataclasses
import heapq
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from dpjax._jaxpr.atoms import atoms_of, rank_of, shape_of, size_of, variables
from dpjax._jaxpr.primitives import Trait, communicates, has, holds, inner_jaxprs
from dpjax._jaxpr.programs import Program, needed
from dpjax._jaxpr.work import multiplications

_FACTORISATION = 100  # Takes about as long as this many products of its matrix with itself.
_STAYS = Trait.KERNEL | Trait.OPAQUE | Trait.FOREIGN | Trait.USES_KEYS
"""Operations that `vmap` may change, or whose text does not say all that they do."""


class Level(NamedTuple):
    before: list[core.JaxprEqn]
    """The equations outside any region that run first."""
    regions: list[Program]


def matrix_flops(eqn: core.JaxprEqn) -> int:
    """The FLOPs of the equation's products of two matrices, and of its factorisations."""
    if eqn.primitive is lax.dot_general_p:
        count = multiplications(eqn)
        return 2 * count if count > max(map(size_of, atoms_of(eqn))) else 0
    if has(eqn, Trait.FACTORISES):
        matrices = eqn.invars[0]
        return 2 * _FACTORISATION * size_of(matrices) * min(shape_of(matrices)[-2:])
    inside = (own for inner in inner_jaxprs(eqn) for own in getattr(inner, "jaxpr", inner).eqns)
    rounds = eqn.params["length"] if eqn.primitive is lax.scan_p else 1
    return rounds * sum(map(matrix_flops, inside))


def _can_move(eqn: core.JaxprEqn) -> bool:
    # Under `vmap`, a `cond` that skips the work on most steps would do it on all.
    return not (eqn.primitive is lax.cond_p or holds(eqn, _STAYS) or communicates(eqn))


@dataclasses.dataclass(eq=False)
class _Region:
    level: int
    places: set[int]
    """The numbers of its equations in the program."""


def in_levels(program: Program) -> list[Level]:
    """The program's equations, in an order that they can run in. They must have no effects."""
    eqns = program.eqns
    levels, regions = _grown(eqns)
    readers = collections.defaultdict(set)
    for place, atoms in enumerate([*(eqn.invars for eqn in eqns), program.outvars]):
        for v in variables(atoms):
            readers[v].add(place)
    for region in regions:
        # What follows the last product, such as a weight decay, is left to the shards.
        own = [eqns[place] for place in sorted(region.places)]
        kept = set(map(id, needed(own, [], must_run=lambda eqn: matrix_flops(eqn) > 0)[0]))
        for place in [place for place in region.places if id(eqns[place]) not in kept]:
            region.places.remove(place)
            levels[place] += 1
    outside = set(range(len(eqns))).difference(*(region.places for region in regions))
    makers = {v: place for place in outside for v in eqns[place].outvars}
    found = [Level([], []) for _ in range(max(levels, default=0) + 1)]
    for region in regions:
        places = region.places | _preparation(eqns, region.places, makers, readers)
        outside -= places
        own = [eqns[place] for place in sorted(places)]
        results = [v for eqn in own for v in eqn.outvars if not readers[v] <= places]
        found[region.level].regions.append(Program(_inputs(own), own, results))
    for place in sorted(outside):
        found[levels[place]].before.append(eqns[place])
    return found


def _grown(eqns: Any) -> tuple[list[int], list[_Region]]:
    """Each equation's level, and the regions, each with all that follows from it alone."""
    levels: list[int] = []
    makers: dict[Any, int] = {}
    region_of: dict[int, _Region] = {}
    for place, eqn in enumerate(eqns):
        sources = [makers[v] for v in variables(eqn.invars) if v in makers]
        level = max((levels[source] for source in sources), default=0)
        touched = {region_of[x] for x in sources if x in region_of and levels[x] == level}
        joins_matrices = bool(touched) and all(rank_of(v) >= 2 for v in eqn.outvars)
        if (len(touched) == 1 or joins_matrices or matrix_flops(eqn)) and _can_move(eqn):
            region = _Region(level, {place}.union(*(x.places for x in touched)))
            region_of |= dict.fromkeys(region.places, region)
        elif touched:
            level += 1
        levels.append(level)
        makers |= dict.fromkeys(eqn.outvars, place)
    return levels, list(dict.fromkeys(region_of.values()))


def _inputs(eqns: list[core.JaxprEqn]) -> list[Any]:
    made = {v for eqn in eqns for v in eqn.outvars}
    return list(dict.fromkeys(v for eqn in eqns for v in variables(eqn.invars) if v not in made))


def _preparation(
    eqns: Any, places: set[int], makers: dict[Any, int], readers: dict[Any, set[int]]
) -> set[int]:
    """The equations before a region that serve only it, as far back as that shrinks its inputs.

    A matrix's norm is one, which would otherwise take a collective for each matrix.
    """

    def candidates() -> Iterator[int]:
        inside, seen = set(places), set[int]()
        latest = [-makers[v] for v in _inputs([eqns[x] for x in places]) if v in makers]
        heapq.heapify(latest)
        while latest:
            if (place := -heapq.heappop(latest)) in seen:
                continue
            seen.add(place)
            if _can_move(eqn := eqns[place]) and all(readers[v] <= inside for v in eqn.outvars):
                inside.add(place)
                yield place
                for v in filter(makers.__contains__, variables(eqn.invars)):
                    heapq.heappush(latest, -makers[v])

    def entries(more: list[int]) -> int:
        return sum(math.prod(shape_of(v)) for v in _inputs([eqns[x] for x in (*places, *more)]))

    found = list(candidates())
    return set(min((found[:count] for count in range(len(found) + 1)), key=entries))
