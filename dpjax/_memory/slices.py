"""Taking a slice such as `logits[:, :-1]` before the product, and not after it.

After the product, the slice would end the region while its values are still wide. Before it, the
slice is one large tile of the region, which can then be tiled like any other code.
"""

from collections.abc import Callable, Iterator
from typing import Any

from jax import lax
from jax.extend import core

from dpjax._jaxpr.atoms import nbytes, rank_of, shape_of
from dpjax._jaxpr.interpret import bind, interpret
from dpjax._jaxpr.primitives import with_nested
from dpjax._jaxpr.programs import Program, needed
from dpjax._memory import steps
from dpjax._memory.regions import Region, pruned
from dpjax._runtime.compat import custom_call


def with_early_slice(
    program: Program, region: Region, tile_bytes: int
) -> Callable[..., list[Any]] | None:
    """`program` as a function, with one slice of the region's results moved, if it has such."""
    if not (slices := list(_slices(program, region, tile_bytes))):
        return None
    first, axis = slices[0]
    (whole,) = first.invars
    leading = needed(_equations(region), [whole])[0]
    # A backward rule of the user's must see the cotangent of all positions, and only once.
    if any((custom_call(own) or [""])[0] == "vjp" for eqn in leading for own in with_nested(eqn)):
        return None
    kept = set(map(id, leading))
    body = Region([step for step in region.steps if id(step.eqn) in kept], [], [whole]).body

    starts, limits = list(first.params["start_indices"]), list(first.params["limit_indices"])
    tile = steps.Tile(starts[axis], limits[axis] - starts[axis], region.positions)
    starts[axis], limits[axis] = 0, tile.size
    # The loss and the accuracy may each take the same slice, and then share one product.
    same = [eqn for eqn, _ in slices if eqn.invars[0] is whole and eqn.params == first.params]
    early = first.replace(invars=[v for v, _ in body.inputs], outvars=[x.outvars[0] for x in same])

    def rule(eqn: core.JaxprEqn, args: list[Any]) -> list[Any]:
        if eqn is not early:
            return bind(eqn, args)
        args = [tile.of(x, split) for x, (_, split) in zip(args, body.inputs, strict=True)]
        return [lax.slice(steps.run(body, tile, args)[0], starts, limits)] * len(same)

    # Regions that were found before go back to being equations, and will be found again.
    dropped = set(map(id, same[1:]))
    eqns = [eqn for own in program.eqns for eqn in _equations(own) if id(eqn) not in dropped]
    moved = pruned(program._replace(eqns=[early if eqn is first else eqn for eqn in eqns]))
    return lambda *args: interpret(moved, args, rule)


def _slices(program: Program, region: Region, tile_bytes: int) -> Iterator[tuple[Any, int]]:
    """Each slice that keeps a large range of the region's positions, with the axis of those."""
    splits = {v: split for v, split in region.body.outputs if split}
    for eqn in program.eqns:
        if isinstance(eqn, Region) or eqn.primitive is not lax.slice_p:
            continue
        (whole,), (part,) = eqn.invars, eqn.outvars
        split = steps.split_of(splits, whole)
        # Slices of the last axis take fused layers apart, and do not end a region along another.
        if not split or split.axis == rank_of(whole) - 1 or set(eqn.params["strides"] or ()) - {1}:
            continue
        is_range = shape_of(part)[split.axis] < shape_of(whole)[split.axis] == region.positions
        if is_range and 4 * nbytes([part]) > tile_bytes:
            yield eqn, split.axis


def _equations(eqn: Any) -> list[core.JaxprEqn]:
    return [step.eqn for step in eqn.steps] if isinstance(eqn, Region) else [eqn]
