"""Running a loss's widest regions in tiles, so that their values never exist whole.

A region becomes a loop over tiles. Its backward pass is a second loop, which computes each tile
again, and so keeps only the region's narrow inputs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from dpjax._core.dtypes import accumulation_dtype
from dpjax._core.placement import Split
from dpjax._jaxpr.atoms import has_gradient, nbytes, size_of, variables
from dpjax._jaxpr.control_flow import Reports, bodies, rebuild
from dpjax._jaxpr.interpret import bind, interpret
from dpjax._jaxpr.primitives import Trait, equations, has, with_nested
from dpjax._jaxpr.programs import Program, flattened
from dpjax._memory import steps
from dpjax._memory.indexing import with_batched_gathers
from dpjax._memory.regions import Finder, Region, has_effects, pruned
from dpjax._memory.slices import with_early_slice
from dpjax._memory.steps import Splits, Tile
from dpjax._runtime.compat import remat_params

TILED = "dpjax_tiled"
"""The name that a `jax.checkpoint` policy sees on the results of a loop over tiles."""
_EXTREMES = {"max": jnp.maximum, "min": jnp.minimum}


def run_in_tiles(jaxpr: Any, args: Sequence[Any], tile_bytes: int) -> list[Any]:
    """Runs `jaxpr`, with tiles of at most `tile_bytes` in place of larger values where it can."""

    def may_be_wide(eqn: core.JaxprEqn) -> bool:
        # A product in 16 bits is often widened to 32 afterwards.
        return eqn.primitive is lax.dot_general_p and 4 * size_of(eqn.outvars[0]) > tile_bytes

    def rule(eqn: Any, args: list[Any]) -> list[Any]:
        if isinstance(eqn, Region):
            return _in_tiles(eqn, args, tile_bytes)
        is_open = eqn.primitive in (lax.scan_p, lax.cond_p) or remat_params(eqn)
        if not (is_open and any(map(may_be_wide, with_nested(eqn)))):
            return bind(eqn, args)

        def body(i: int, operands: list[Any], _: None) -> tuple[list[Any], Reports]:
            return run_in_tiles(bodies(eqn)[i], operands, tile_bytes), {}

        return bind(eqn, [], lambda: rebuild(eqn, args, body)[0])

    if not any(map(may_be_wide, equations(jaxpr))):
        return interpret(jaxpr, args, bind)
    program = flattened(jaxpr, lambda eqn: has(eqn, Trait.PLAIN_CALL), keep_lines=True)
    program = pruned(with_batched_gathers(program))
    finder = Finder(program.eqns, program.outvars, tile_bytes)
    # Of equal results, that of the larger operands comes first: a layer's, before its adapter's.
    products = sorted(
        filter(may_be_wide, program.eqns),
        key=lambda eqn: (-size_of(eqn.outvars[0]), -nbytes(eqn.invars)),
    )
    for product in products:
        place = finder.made_at.get(product.outvars[0])
        if place is None or program.eqns[place] is not product:
            continue  # It is part of another product's region.
        regions = [x for x in finder.regions(product) if x.widest > tile_bytes]
        for region in regions:
            if shifted := with_early_slice(program, region, tile_bytes):
                return run_in_tiles(jax.make_jaxpr(shifted)(*args), args, tile_bytes)
        for region in sorted(filter(_pays, regions), key=functools.partial(_cost, tile_bytes)):
            if replaced := _with_region(program, region):
                program, finder = replaced, Finder(replaced.eqns, replaced.outvars, tile_bytes)
                break
    return interpret(program, args, rule)


def _pays(region: Region) -> bool:
    return region.positions > 1 and 2 * nbytes(region.outvars) <= region.widest


def _tile_size(region: Region, tile_bytes: int) -> int:
    """The positions in a tile. A size that divides the axis saves compiling a last, shorter one."""
    most = max(1, region.positions * tile_bytes // region.footprint)
    even = (size for size in range(most, most // 2, -1) if region.positions % size == 0)
    return next(even, most)


def _cost(tile_bytes: int, region: Region) -> tuple[int, int]:
    """The bytes that stay too large, and then those that each tile must read again."""
    size = _tile_size(region, tile_bytes)
    shared = nbytes(v for v, split in region.body.inputs if not split)
    # Such as the counters of a random draw, which can be made in tiles only along some axes.
    wide = nbytes(v for v, split in region.body.inputs if split and 2 * nbytes([v]) > region.widest)
    excess = wide + max(0, region.footprint * size // region.positions - tile_bytes)
    return excess, shared * (region.positions // size)


def _with_region(program: Program, region: Region) -> Program | None:
    """`program` with the region in place of its equations, unless that would reorder effects."""
    own = set(map(id, region.eqns))
    last = max(i for i, eqn in enumerate(program.eqns) if id(eqn) in own)
    before, after, waiting = list[Any](), list[Any](), set(region.outvars)
    for eqn in (eqn for eqn in program.eqns[:last] if id(eqn) not in own):
        if waiting.isdisjoint(variables(eqn.invars)):
            before.append(eqn)
        else:
            after.append(eqn)
            waiting.update(eqn.outvars)
    if any(map(has_effects, after)) and any(map(has_effects, before)):
        return None
    eqns: list[Any] = [*before, region, *after, *program.eqns[last + 1 :]]
    return pruned(program._replace(eqns=eqns))


def _in_tiles(region: Region, args: Sequence[Any], tile_bytes: int) -> list[Any]:
    body, size, positions = region.body, _tile_size(region, tile_bytes), region.positions
    given, made = ([split for _, split in keys] for keys in (body.inputs, body.outputs))
    reductions = {v: step.strategy.op for step in body.steps for v in step.eqn.outvars}
    ops = [reductions[v] for v in region.outvars]

    def one_tile(tile: Tile, args: list[Any]) -> list[Any]:
        def run(start: Any, *args: Any) -> list[Any]:
            return steps.run(body, tile._replace(start=start), args)

        if tile.size > 1:
            return run(tile.start, *args)
        # A single position, such as a whole row, may be too large still, and have other axes.
        jaxpr = jax.make_jaxpr(run)(tile.start, *args)
        return run_in_tiles(jaxpr, [tile.start, *args], tile_bytes)

    @jax.custom_vjp
    def tiled(*args: Any) -> list[Any]:
        types = [v.aval for v in region.outvars]
        return _over_tiles(one_tile, size, positions, (args, given), (types, made), ops)

    def forward(*primals: Any) -> tuple[list[Any], Any]:
        args = [x.value for x in primals]
        # A dict's keys are static, which tells the backward rule what to differentiate.
        wanted = (
            i for i, x in enumerate(primals) if x.perturbed and has_gradient(region.invars[i])
        )
        return tiled(*args), (args, dict.fromkeys(wanted))

    def backward(residuals: Any, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        args, wanted = residuals[0], sorted(residuals[1])
        used = [i for i, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)]

        def pullback(tile: Tile, values: list[Any]) -> list[Any]:
            def fn(own: dict[int, Any]) -> list[Any]:
                operands = [own.get(i, x) for i, x in enumerate(values[: len(args)])]
                results = one_tile(tile, operands)
                return [results[i] for i in used]

            vjp = jax.vjp(fn, {i: values[i] for i in wanted})[1]
            return jax.tree.leaves(vjp(values[len(args) :]))

        values = [*args, *(cotangents[i] for i in used)], given + [made[i] for i in used]
        grads = [args[i] for i in wanted], [given[i] for i in wanted]
        # The gradient of a maximum is shared among its ties, which no single tile knows of.
        own_size = positions if any(ops[i] in _EXTREMES for i in used) else size
        found = _over_tiles(pullback, own_size, positions, values, grads, ["sum"] * len(wanted))
        return tuple(map(dict(zip(wanted, found, strict=True)).get, range(len(args))))

    tiled.defvjp(forward, backward, symbolic_zeros=True)
    return [checkpoint_name(x, TILED) for x in tiled(*args)]


def _over_tiles(
    fn: Callable[[Tile, list[Any]], list[Any]],
    size: int,
    positions: int,
    operands: tuple[Sequence[Any], Splits],
    results: tuple[Sequence[Any], Splits],
    ops: Sequence[str | None],
) -> list[Any]:
    """Runs `fn` on each tile of the `operands`, and assembles arrays like the `results`.

    Those that have no tiled axis are combined by their `ops`. Sums are kept in at least 32 bits.
    """

    def combine(tile: Tile, total: Any, part: Any, split: Split | None, op: Any) -> Any:
        if split:
            offset = tile.offset(total.shape[split.axis])
            return lax.dynamic_update_slice_in_dim(total, part, offset, split.axis)
        if op == "sum":
            return total + part.astype(total.dtype)
        return jnp.where(tile.start == 0, part, _EXTREMES[op](total, part))

    def add(size: int, totals: list[Any], start: Any) -> tuple[list[Any], None]:
        tile = Tile(start, size, positions)
        parts = fn(tile, list(map(tile.of, *operands)))
        return list(map(functools.partial(combine, tile), totals, parts, results[1], ops)), None

    def zeros(like: Any, split: Split | None, op: str | None) -> jax.Array:
        is_rounded = op == "sum" and not split and jnp.issubdtype(like.dtype, jnp.floating)
        return jnp.zeros(like.shape, accumulation_dtype(like.dtype) if is_rounded else like.dtype)

    count, rest = divmod(positions, size)
    totals, starts = list(map(zeros, *results, ops)), jnp.arange(count, dtype=jnp.int32) * size
    # Inside a scan over layers, JAX would otherwise hoist what is the same in each layer, and so
    # stack all tiles of a mask.
    starts = lax.optimization_barrier((starts, operands[0]))[0]
    totals, _ = lax.scan(functools.partial(add, size), totals, starts)
    if rest:
        totals, _ = add(rest, totals, jnp.int32(count * size))
    return [x.astype(like.dtype) for x, like in zip(totals, results[0], strict=True)]
