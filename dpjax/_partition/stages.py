"""Gradient accumulation in stages, for a step in which micro-batches need each other's values.

The step of one micro-batch, backward pass included, marks each such value with `total`. This
module cuts the step at those marks. A *stage* is one loop over the micro-batches, which computes
the terms of the totals that need only earlier totals. The last stage is the step itself, with all
totals known. With in-batch negatives that is GradCache: embed all rows, find the cotangents of the
embeddings, and then run each micro-batch forward and backward.

A stage recomputes what it needs. Only small per-row values, such as embeddings, are *kept* from
an earlier stage, and the copies that `comparisons.py` asks for.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from dpjax._collectives.totals import over_devices
from dpjax._core.trees import PyTree
from dpjax._jaxpr.atoms import nbytes, rank_of, variables
from dpjax._jaxpr.interpret import bind, interpret
from dpjax._jaxpr.primitives import Trait, callee, equations, has, with_nested
from dpjax._jaxpr.programs import Program, flattened, needed
from dpjax._jaxpr.work import multiplications
from dpjax._partition.comparisons import with_copies
from dpjax._partition.reshard import COMBINE, neutral
from dpjax._runtime.compat import has_side_effects

MOST_PASSES = 3
"""The most work that all stages together may take, in forward and backward passes."""

_FUSED = 4  # XLA stores about one in this many of the values that a trace computes.

_total_p = core.Primitive("dpjax_total")  # It is never lowered, since `in_stages` removes it.
_total_p.def_abstract_eval(lambda term, **_: term)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def total(term: jax.Array, op: str, gathers: bool = False) -> jax.Array:
    """`term` combined over all micro-batches of all devices. Only a sum has a gradient.

    A sum `gathers` if each of its entries comes from one term, and is zero in the others.
    """
    return _total_p.bind(term, op=op, gathers=gathers)


total.defvjp(lambda *args: (total(*args), None), lambda op, _, __, grad: (total(grad, op),))


class CannotStage(Exception):
    """The step cannot be cut. The message continues "Micro-batches need each other's values"."""


MicroStep = Callable[[PyTree, PyTree], PyTree]
"""A function that takes a state and one micro-batch, and returns the state last."""


class Staged(NamedTuple):
    """The last stage, for the caller to loop over."""

    fn: MicroStep
    micro_batches: PyTree
    """Stacked, with any kept values."""
    passes: float = 1
    """The multiplications of all stages, over those of the last."""


@dataclasses.dataclass(eq=False)
class _Stage:
    totals: list[core.JaxprEqn]
    """The marks whose terms it computes."""
    eqns: list[core.JaxprEqn]
    reads: list[Any]
    """The variables that it takes from earlier stages, and that differ by micro-batch."""
    keeps: dict[Any, None] = dataclasses.field(default_factory=dict)
    """The variables that later stages take from it, in order."""


def in_stages(fn: MicroStep, state: PyTree, micro_batches: PyTree) -> Staged:
    """Runs all stages but the last. Raises `CannotStage` if they would cost too much."""
    one = jax.tree.map(lambda x: x[0], micro_batches)
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(state, one)
    if not any(eqn.primitive is _total_p for eqn in equations(jaxpr)):
        return Staged(fn, micro_batches)
    program, stacked = _flat(jaxpr), jax.tree.leaves(micro_batches)
    carried = len(jax.tree.leaves(state))
    *earlier, last = stages = _plan(program, carried, len(stacked[0]))

    totals: dict[Any, jax.Array] = {}
    per_micro_batch = dict(zip(program.invars[carried:], stacked, strict=True))
    for stage in earlier:
        found, kept = _run(stage, program, jax.tree.leaves(state), totals, per_micro_batch)
        totals, per_micro_batch = totals | found, per_micro_batch | kept
    names = [*program.invars[carried:], *last.reads]

    @jax.jit
    def last_stage(state: PyTree, own: list[jax.Array]) -> PyTree:
        given = zip([*program.invars[:carried], *names], jax.tree.leaves(state) + own, strict=True)
        results = _evaluate(last.eqns, totals | dict(given), program.outvars)
        return jax.tree.structure(shapes).unflatten(results)

    passes = sum(_work(stage.eqns) for stage in stages) / max(_work(program.eqns), 1)
    return Staged(last_stage, [per_micro_batch[v] for v in names], passes)


def _holds_total(eqn: core.JaxprEqn) -> bool:
    return any(own.primitive is _total_p for own in with_nested(eqn))


def _flat(jaxpr: Any) -> Program:
    """The step without dead code, and with every total among its outermost equations."""

    def inlines(eqn: core.JaxprEqn) -> bool:
        return has(eqn, Trait.PLAIN_CALL) or (callee(eqn) is not None and _holds_total(eqn))

    program = flattened(jaxpr, inlines)
    eqns, _ = needed(program.eqns, program.outvars, must_run=has_side_effects)
    if any(eqn.primitive is not _total_p and _holds_total(eqn) for eqn in eqns):
        raise CannotStage("inside a loop or a cond, which cannot be cut into stages")
    return program._replace(eqns=eqns)


def _plan(program: Program, carried: int, micro_batches: int) -> list[_Stage]:
    """The stages in order. The first `carried` inputs and the last results are the state."""
    allowed = MOST_PASSES * _work(program.eqns)
    marks = [eqn for eqn in program.eqns if eqn.primitive is _total_p]
    known, earliest = {eqn.outvars[0] for eqn in marks}, _earliest_stages(program.eqns)
    picking = (e.outvars[0] for e in marks if e.params["op"] != "sum" or e.params["gathers"])
    by_rows = _descendants(program.eqns, [v for v in program.invars if rank_of(v)])
    picks = {v: earliest[v] - 1 for v in picking}
    eqns, copies = with_copies(program.eqns, picks, earliest, by_rows)
    program = program._replace(eqns=eqns)
    varying, pinned = _descendants(eqns, program.invars), _pinned(eqns, copies)

    stages: list[_Stage] = []
    made_by: dict[Any, _Stage] = {}
    kept: set[Any] = set()
    room = 0  # All kept values together may take as many bytes as a stage does for one micro-batch.
    for number in range(max((earliest[v] for v in known), default=0) + 1):
        totals = [eqn for eqn in marks if earliest[eqn.outvars[0]] == number + 1]
        given = known | (pinned & made_by.keys())
        if totals:
            results = [eqn.invars[0] for eqn in totals] + copies.get(number, [])
            if needed(program.eqns, results, known)[1].intersection(program.invars[:carried]):
                results += program.outvars[len(program.outvars) - carried :]
            budget = max(room // micro_batches - nbytes(kept), 0)
            given |= _worth_keeping(program, results, given, made_by, kept, budget)
            eqns, read = needed(program.eqns, results, given)
        else:  # The last stage keeps nothing, since its backward pass needs every layer's values.
            eqns, read = needed(program.eqns, program.outvars, given, has_side_effects)
        made = [v for eqn in eqns for v in eqn.outvars if v in varying]
        taken = (read & given).difference(made)
        reads = [v for v in made_by if v in taken]
        for v in reads:
            made_by[v].keeps[v] = None
        stages.append(_Stage(totals, eqns, reads))
        made_by |= dict.fromkeys(made, stages[-1])
        kept.update(reads)
        room = max(room, nbytes(made) // _FUSED)
        if (allowed := allowed - _work(eqns)) < 0:
            raise CannotStage(
                "in so many places that accumulating in stages would take over "
                f"{MOST_PASSES} times the work of one forward and backward pass"
            )
    return stages


def _pinned(eqns: Sequence[core.JaxprEqn], copies: dict[int, list[Any]]) -> set[Any]:
    """The variables that only one stage may compute.

    They are the copies, and what shares a barrier with the source of one, as the number of ties
    does with an extreme.
    """
    pinned = {v for own in copies.values() for v in own}
    sources = {eqn.invars[0] for eqn in eqns if pinned.intersection(eqn.outvars)}
    barriers = (eqn for eqn in eqns if eqn.primitive is lax.optimization_barrier_p)
    return pinned.union(*(eqn.outvars for eqn in barriers if sources.intersection(eqn.outvars)))


def _earliest_stages(eqns: Sequence[core.JaxprEqn]) -> dict[Any, int]:
    """For each variable, the first stage that can have it: the most totals on a path to it."""
    earliest: dict[Any, int] = {}
    for eqn in eqns:
        stage = max((earliest.get(v, 0) for v in variables(eqn.invars)), default=0)
        earliest |= dict.fromkeys(eqn.outvars, stage + 1 if eqn.primitive is _total_p else stage)
    return earliest


def _descendants(eqns: Sequence[core.JaxprEqn], sources: Collection[Any]) -> set[Any]:
    """The variables that are computed from `sources`, with no total in between."""
    found, reached = set[Any](), set(sources)
    for eqn in eqns:
        if eqn.primitive is not _total_p and not reached.isdisjoint(variables(eqn.invars)):
            found.update(eqn.outvars)
            reached.update(eqn.outvars)
    return found


def _worth_keeping(
    program: Program,
    results: list[Any],
    given: set[Any],
    made: Collection[Any],
    kept: set[Any],
    budget: int,
) -> set[Any]:
    """The variables that a stage should take from earlier ones, to compute its `results`.

    They are among those `made` so far. Those that are not `kept` already take at most `budget`
    bytes of each micro-batch.
    """
    limit, candidates = budget, set(made)
    while True:
        candidates = {v for v in candidates if v in kept or nbytes([v]) <= limit}
        eqns, read = needed(program.eqns, results, given | candidates)
        # A recomputed value may differ in its last bit, and the gradient of a maximum compares it
        # with the result. So nothing is kept that comes from a value which is computed again.
        again = {v for eqn in eqns for v in eqn.outvars if v in made}
        stale = again | _descendants(program.eqns, again)
        if read & candidates & stale:
            candidates -= stale
        elif nbytes((read & candidates) - kept) > budget:
            limit //= 2
        else:
            return read & candidates


def _work(eqns: Sequence[core.JaxprEqn]) -> int:
    return sum(map(multiplications, eqns))


def _evaluate(eqns: Sequence[core.JaxprEqn], given: dict[Any, Any], results: Any) -> list[Any]:
    return interpret(Program(list(given), eqns, results), list(given.values()), bind)


def _run(
    stage: _Stage,
    program: Program,
    state: list[jax.Array],
    totals: dict[Any, jax.Array],
    per_micro_batch: dict[Any, jax.Array],
) -> tuple[dict[Any, jax.Array], dict[Any, jax.Array]]:
    """The stage's totals, and its kept values for all micro-batches, by their variables."""
    ops, terms = [e.params["op"] for e in stage.totals], [e.invars[0] for e in stage.totals]
    old_state, new_state = (
        program.invars[: len(state)],
        program.outvars[len(program.outvars) - len(state) :],
    )
    names = [*program.invars[len(state) :], *stage.reads]
    read = set(variables([*terms, *(v for eqn in stage.eqns for v in eqn.invars)]))
    if read.isdisjoint(old_state):
        old_state, new_state, state = [], [], []

    def one(carry: Any, own: list[jax.Array]) -> tuple[Any, list[jax.Array]]:
        sums, state = carry
        given = totals | dict(zip([*old_state, *names], state + own, strict=True))
        wanted, structure = jax.tree.flatten((terms, list(new_state), list(stage.keeps)))
        found, state, kept = structure.unflatten(_evaluate(stage.eqns, given, wanted))
        return ([COMBINE[op](a, b) for op, a, b in zip(ops, sums, found, strict=True)], state), kept

    types: list[Any] = [v.aval for v in terms]
    first = [jnp.full(x.shape, neutral(op, x.dtype)) for op, x in zip(ops, types, strict=True)]
    (sums, _), kept = lax.scan(one, (first, state), [per_micro_batch[v] for v in names])
    results = [eqn.outvars[0] for eqn in stage.totals]
    with jax.named_scope("dpjax_stage"):
        found = dict(zip(results, over_devices(sums, ops), strict=True))
    return found, dict(zip(stage.keeps, kept, strict=True))
