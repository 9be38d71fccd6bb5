"""Making a step fit its memory, by choosing the options that the user has left open.

`init` knows no batch, so it takes the first layout in which the state and its gradient fit. A step
chooses the rest for each shape of batch, and moves the state to a more sharded layout if it must.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import optax

from dpjax._core.cards import CARDS
from dpjax._core.origin import Layout
from dpjax._core.sizes import readable
from dpjax._core.state import TrainState
from dpjax._core.trees import PyTree, by_path
from dpjax._data.batch import Batch
from dpjax._execute.spmd_function import SpmdFunction, signature
from dpjax._inspect.explain import Explanation, cluster_of
from dpjax._inspect.links import Cluster
from dpjax._memory.search import fastest_that_fits
from dpjax._runtime import world
from dpjax._runtime.allocator import return_freed_memory
from dpjax._runtime.compat import is_tracing
from dpjax._runtime.mesh import topology_of
from dpjax._step import verdicts
from dpjax._step.candidates import Built, Candidates, Given, without_shardings
from dpjax._step.init import Init, first_state, moved
from dpjax._step.ladders import ladders
from dpjax._step.options import Choice, Options, StateLayout
from dpjax._step.plan import StepPlan, gradient_bytes, state_bytes

_UNDERESTIMATE = 3
"""The most by which an estimate of temporary memory is taken to be too low."""
_ONLY_COUNTERS = 1024
"""The bytes of an optimizer's state below which `shard_optimizer` alone is not worth trying."""
Chosen = tuple[SpmdFunction, TrainState, PyTree]
"""The function to run, and the state and the batch as it takes them."""


class _Recent(NamedTuple):
    """What a call has found for a state's `Layout` and a shape of batch."""

    before: Layout
    """The state's own layout. It is kept so that no other object gets its id."""
    after: Layout
    choice: Choice


class Fitter:
    """A step's functions, one for each choice, and the choice for each shape of arguments."""

    def __init__(
        self,
        options: Options,
        optimizer: optax.GradientTransformation,
        donate: bool,
        build: Callable[[Options], Built],
    ) -> None:
        self.options, self._optimizer, self._donate, self._build = options, optimizer, donate, build
        self._layouts = options.layouts() if options.memory else [(options.choice.layout, True)]
        self._built = {options.choice: build(options)}
        self.latest = self._built[options.choice].function
        """The function that was last chosen, which places the next batch."""
        self.init: Init = functools.partial(first_state, optimizer, self._first_plan)
        self._choices: dict[Any, Choice] = {}
        self._recent: dict[Any, _Recent] = {}
        self._is_on_cpus = options.mesh.devices.flat[0].platform == "cpu"
        self._said: set[Choice] = set()

    def _for(self, choice: Choice) -> Built:
        if choice not in self._built:
            self._built[choice] = self._build(self.options.choosing(choice))
            self._built[choice].function.stand_in_for(self.latest)
        return self._built[choice]

    def _first_plan(self, params: PyTree) -> StepPlan:
        limit = self.options.memory
        for layout, _ in self._layouts:
            plan_for, function = self._for(self.options.choice._replace(layout=layout))
            plan = plan_for(params)
            stored = sum(state_bytes(plan, self._optimizer, params)) if limit else 0
            if not limit or (1 if self._donate else 2) * stored + gradient_bytes(plan) <= limit:
                break
        # Shapes take no memory, and `explain` must be able to say that they do not fit.
        if limit and stored > limit and not is_tracing():
            raise ValueError(verdicts.state_too_large(self.options, plan, self._optimizer, params))
        self.latest = function
        return plan

    def for_call(self, state: TrainState, batch: PyTree, extra: PyTree) -> Chosen:
        """What to run. All processes call this together. The state may be moved, and deleted."""
        if not self.options.memory:
            return self.latest, state, batch
        batch = self.latest.place(batch)
        # Reading a state's shapes takes too long for every step, and a run keeps its `Layout`.
        shapes, layout = signature((batch, extra)), state.origin.layout
        known = self._recent.get((id(layout), shapes))
        # A `jit` of the user's hands on the layout that it was traced with, before any move.
        if known is None or (known.after is not layout and not _is_placed(state, known.after)):
            choice, state = self._prepared(state, batch, extra)
            known = _Recent(layout, state.origin.layout, choice)
            self._recent[id(layout), shapes] = known
            self._recent[id(known.after), shapes] = known._replace(before=known.after)
        elif known.after is not layout:
            state = replace(state, origin=replace(state.origin, layout=known.after))
        if self._is_on_cpus:
            jax.block_until_ready(state.step)  # Or two steps would hold their temporaries at once.
        self.latest = self._for(known.choice).function
        return self.latest, state, batch

    def _prepared(
        self, state: TrainState, batch: Batch, extra: PyTree
    ) -> tuple[Choice, TrainState]:
        """The choice for a call, and the state in its layout."""
        candidates = self._candidates(state, batch, extra, together=True)
        choice = self._choice(candidates, self._donate)
        if choice.layout != candidates.given.choice.layout:
            plan_for, function = self._for(choice)
            function.check(candidates.state_for(choice.layout), batch, extra)  # While it is there.
            state = moved(plan_for(state.params), state)
            self._choices[self._key(state, batch, extra, True, self._donate)] = choice
        if self._is_on_cpus:
            return_freed_memory()
        return choice, state

    def for_shapes(self, state: TrainState, batch: PyTree, extra: PyTree, may_move: bool) -> Chosen:
        """What to trace, in `lower` or in the user's own `jit`. One process may call this alone."""
        if not self.options.memory:
            return self.latest, state, batch
        batch = self.latest.place(batch)
        args = without_shardings((state, batch, extra)) if is_tracing() else (state, batch, extra)
        with jax.core.eval_context(), jax.set_mesh(None):
            candidates = self._candidates(args[0], args[1], args[2], together=False)
            choice = self._choice(candidates, may_move and self._donate)
        self.latest = self._for(choice).function
        return self.latest, candidates.state_for(choice.layout) if may_move else state, batch

    def explain(
        self, state: TrainState, batch: PyTree, extra: PyTree, cluster: Cluster | None
    ) -> Explanation:
        batch = self.latest.place(batch)
        candidates = self._candidates(state, batch, extra, together=False, cluster=cluster)
        choice = self._choices.get(self._key(state, batch, extra, True, self._donate))
        return verdicts.explanation(candidates, choice or self._search(candidates, self._donate))

    def _layouts_from(self, state: TrainState) -> list[tuple[StateLayout, bool]]:
        """The state's own layout, and those that it may move to."""
        names = [layout for layout, _ in self._layouts]
        own = state.origin.layout.options
        return self._layouts[names.index(own) if own in names else 0 :]

    def _candidates(
        self,
        state: TrainState,
        batch: Batch,
        extra: PyTree,
        together: bool,
        cluster: Cluster | None = None,
    ) -> Candidates:
        mesh = self.options.mesh
        device = mesh.devices.flat[0]
        cards = (x for x in CARDS.values() if x.device_kind == device.device_kind)
        cluster = cluster or cluster_of(topology_of(mesh).link, next(cards, CARDS["H100"]), None)
        as_written = self.options.choice._replace(layout=self._layouts_from(state)[0][0])
        given = Given(state, batch, extra, as_written)
        modelled = None if self._is_on_cpus else cluster
        return Candidates(self.options, self._optimizer, self._for, given, modelled, together)

    def _key(
        self, state: TrainState, batch: Batch, extra: PyTree, together: bool, may_move: bool
    ) -> Any:
        return signature((state, batch, extra)), state.origin.layout.options, together, may_move

    def _choice(self, candidates: Candidates, may_move: bool) -> Choice:
        """The choice for these arguments. It is announced once, or refused if it does not fit."""
        args, limit, together = candidates.given[:3], self.options.memory, candidates.together
        # What one process has found alone must not let it skip a search that the others start.
        keys = self._key(*args, True, may_move), self._key(*args, together, may_move)
        if known := next(filter(None, map(self._choices.get, keys)), None):
            return known
        choice = candidates.given.choice
        if together:
            candidates.agree_on(choice)
        # A call compiles anyway. Others would compile twice, which a small step is spared.
        least = candidates.stored(choice) + _UNDERESTIMATE * candidates.temporary(choice)
        if together or least > limit:
            choice = self._search(candidates, may_move)
            if candidates.peak(choice) > limit:
                raise ValueError(verdicts.refusal(candidates, choice))
        if choice != self.options.choice and choice not in self._said and world.init().is_main:
            self._said.add(choice)
            print(
                f"dpjax: to fit {readable(limit)} on each device, this step uses "
                f"{verdicts.changes(self.options, choice)}. Pass those to make_train_step to pin "
                "them.",
                file=sys.stderr,
            )
        self._choices[keys[1]] = choice
        return choice

    def _search(self, candidates: Candidates, may_move: bool) -> Choice:
        if not self.options.memory:
            return candidates.given.choice
        layouts = self._layouts_from(candidates.given.state)[: None if may_move else 1]
        first = layouts[0][0]
        if candidates.arguments(first)["optimizer state"] < _ONLY_COUNTERS:
            layouts = [(first, True), *(x for x in layouts[1:] if x[0] != (True, False))]
        plans = ladders(self.options, layouts, candidates.rows)
        return fastest_that_fits(candidates, plans, self.options.memory)


def _is_placed(state: TrainState, layout: Layout) -> bool:
    """Whether the state's arrays have the layout's shardings."""
    leaves = by_path(state)
    return leaves.keys() == layout.shardings.keys() and all(
        isinstance(x, jax.Array) and x.sharding.is_equivalent_to(layout.shardings[path], x.ndim)
        for path, x in leaves.items()
    )
