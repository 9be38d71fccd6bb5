"""Preparing the weights once for all micro-batches, where the memory allows.

A mixed-precision model casts each weight to 16 bits, and under `shard_params` each weight is
gathered and its gradient reduce-scattered. Inside the accumulation loop, every micro-batch would
repeat that. So the cast and the gather are moved before the loop, and the weights are *held* until
it ends. Their gradients then add up on each device, and are reduced once, in buckets.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._collectives.groups import Groups
from dpjax._core.dtypes import accumulation_bytes
from dpjax._core.errors import CannotHold
from dpjax._core.trees import PyTree, by_path
from dpjax._jaxpr.atoms import dtype_of, open_jaxpr, size_of, variables
from dpjax._jaxpr.control_flow import bodies
from dpjax._jaxpr.interpret import constants
from dpjax._jaxpr.live_bytes import live_bytes
from dpjax._jaxpr.narrower import with_narrower_inputs
from dpjax._jaxpr.primitives import is_plain_call
from dpjax._loss.micro_batches import last_of
from dpjax._loss.objective import Objective
from dpjax._partition.shards.gather import all_gather
from dpjax._partition.shards.weights import Weight
from dpjax._partition.stages import Staged
from dpjax._runtime.compat import scan_layout
from dpjax._step.plan import StepPlan, reduced_once

_VIEWS = lax.reshape_p, lax.transpose_p, lax.squeeze_p
_CAST = lax.convert_element_type_p


def with_held_weights(objective: Objective, plan: StepPlan) -> tuple[Objective, StepPlan]:
    """The objective to differentiate, which takes the held weights, and the plan for it."""
    jaxpr, stored, gatherer = objective.loss.jaxpr, by_path(objective.params), plan.gatherer
    uses, groups, held, dims = _Uses(), Groups(gatherer.shards), {}, {}
    for i, (path, x) in enumerate(stored.items()):
        var, dim = jaxpr.jaxpr.invars[i], gatherer.dims[i] if gatherer.dims else None
        if path in plan.tables or (dim is not None and uses.few_rows(jaxpr, var, plan.accumulate)):
            held[path], dims[path] = x, dim
            continue
        if dtype := uses.only_cast(jaxpr, var):
            x = x.astype(dtype)
        if dim is not None:
            x = all_gather(Weight(x, dim, var.aval.shape[dim], x.dtype, groups), None)
        held[path], dims[path] = x, None
    if all(held[path] is x for path, x in stored.items()):
        if gatherer.is_needed:  # The plan that gathers at each use suits it better.
            raise CannotHold
        return objective, plan
    jaxpr = with_narrower_inputs(jaxpr, {i: x.dtype for i, x in enumerate(held.values())})
    objective = dataclasses.replace(
        objective,
        loss=dataclasses.replace(objective.loss, jaxpr=jaxpr),
        params=jax.tree.structure(objective.params).unflatten(held.values()),
        gatherer=dataclasses.replace(gatherer, dims=tuple(dims.values())),
    )
    return objective, reduced_once(plan, [path for path, dim in dims.items() if dim is None])


def check_room(plan: StepPlan, stored: PyTree, held: Objective, staged: Staged) -> None:
    """Raises `CannotHold` unless the step fits with the held weights beside the `stored` ones."""
    pairs = zip(jax.tree.leaves(stored), jax.tree.leaves(held.params), strict=True)
    copies = [new for old, new in pairs if new is not old]
    closed_over = {id(x): x for x in constants(held.loss.jaxpr) if hasattr(x, "shape")}
    arrays = jax.tree.leaves((copies, held.ctx, staged.micro_batches, list(closed_over.values())))
    weights = by_path(held.params)
    sums = sum(accumulation_bytes(weights[path]) for path in plan.params if path not in plan.tables)
    one_pass = jax.make_jaxpr(staged.fn)(held.ctx.model_state, last_of(staged.micro_batches))
    if sum(x.size * x.dtype.itemsize for x in arrays) + sums + live_bytes(one_pass) > plan.room:
        raise CannotHold


class _Uses:
    """Follows a parameter through views, calls and the layers of a scan, to what reads it."""

    def __init__(self) -> None:
        self._readers = functools.cache(_readers)

    def _ends(self, jaxpr: Any, var: Any, through: Sequence[Any]) -> Iterator[Any]:
        """The equations that read `var`, after the primitives `through`. None is for a result."""
        for eqn, place in self._readers(open_jaxpr(jaxpr))[var]:
            is_layers = eqn and eqn.primitive is lax.scan_p and place >= sum(scan_layout(eqn))
            if eqn and (is_layers or is_plain_call(eqn)):
                (body,) = bodies(eqn)
                yield from self._ends(body, open_jaxpr(body).invars[place], through)
            elif eqn and eqn.primitive in through:
                yield from self._ends(jaxpr, eqn.outvars[0], through)
            else:
                yield eqn

    def only_cast(self, jaxpr: Any, var: Any) -> Any:
        """The 16-bit dtype of a float32 parameter whose one use is a cast to that, or else None.

        With a second use, even in another round of a loop, its gradient is a sum in float32.
        """
        ends = list(self._ends(jaxpr, var, _VIEWS))
        if dtype_of(var) != jnp.float32 or len(ends) != 1 or not ends[0]:
            return None
        dtype = ends[0].params["new_dtype"] if ends[0].primitive is _CAST else None
        return dtype if dtype in (jnp.bfloat16, jnp.float16) else None

    def few_rows(self, jaxpr: Any, var: Any, accumulate: int) -> bool:
        """Whether the step only looks up rows of a parameter, and far fewer than it has."""
        ends = list(self._ends(jaxpr, var, (*_VIEWS, _CAST)))
        if not all(eqn and eqn.primitive is lax.gather_p for eqn in ends):
            return False
        return 8 * accumulate * sum(size_of(eqn.outvars[0]) for eqn in ends) < size_of(var)


def _readers(jaxpr: core.Jaxpr) -> dict[Any, list[tuple[Any, int]]]:
    """For each variable, the equations that read it, with its place among their operands."""
    found = collections.defaultdict(list)
    for eqn, atoms in [*((eqn, eqn.invars) for eqn in jaxpr.eqns), (None, jaxpr.outvars)]:
        for place, atom in enumerate(atoms):
            if variables([atom]):
                found[atom].append((eqn, place))
    return found
