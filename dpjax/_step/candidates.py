"""One call's arguments under each plan: the traces, the compiled programs, and what they need."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from dpjax import host
from dpjax._core.errors import Refusal
from dpjax._core.state import TrainState
from dpjax._core.trees import PyTree
from dpjax._data.batch import Batch
from dpjax._execute.per_device import lowered
from dpjax._execute.spmd_function import Report, SpmdFunction
from dpjax._inspect.compiled import compiled_alone, peak_bytes
from dpjax._inspect.hlo import parse
from dpjax._inspect.links import Cluster
from dpjax._inspect.timeline import play
from dpjax._jaxpr.atoms import open_jaxpr
from dpjax._jaxpr.interpret import without_sharding
from dpjax._jaxpr.primitives import Trait, has, inner_jaxprs
from dpjax._memory import estimate
from dpjax._runtime.mesh import shardings_of
from dpjax._step import ladders
from dpjax._step.init import as_stored_by
from dpjax._step.options import Choice, Options
from dpjax._step.plan import StepPlan, gradient_bytes, state_bytes


class Built(NamedTuple):
    """A step with all of its options decided."""

    plan_for: Callable[[PyTree], StepPlan]
    function: SpmdFunction


class Given(NamedTuple):
    """A call's arguments, and the choice that takes them as they are."""

    state: TrainState
    batch: Batch
    extra: PyTree
    choice: Choice


class Candidates:
    """What `search.Plans` asks. Each answer is worked out once."""

    def __init__(
        self,
        options: Options,
        optimizer: Any,
        built: Callable[[Choice], Built],
        given: Given,
        cluster: Cluster | None,
        together: bool,
    ) -> None:
        """`together` says that all processes search at once, and will run what they find."""
        self.options, self.optimizer, self.built, self.given = options, optimizer, built, given
        self.cluster, self.together = cluster, together
        self.rows = given.batch.mask.shape[0] // options.mesh.size
        self.state_for = functools.cache(self._state_for)
        self.traced = functools.cache(self._traced)
        self.buffers = functools.cache(self._buffers)
        self.compiled = functools.cache(self._compiled)
        self.arguments = functools.cache(self._arguments)
        self.peak = functools.cache(self._peak)
        self.temporary = functools.cache(self._temporary)

    def plan(self, layout: Any) -> StepPlan:
        return self.built(self.given.choice._replace(layout=layout)).plan_for(
            self.given.state.params
        )

    def _state_for(self, layout: Any) -> TrainState:
        """The state's shapes in a layout. With its shardings, a call can reuse their program."""
        state, plan = without_shardings(self.given.state), self.plan(layout)
        if layout != self.given.choice.layout:
            state = jax.eval_shape(functools.partial(as_stored_by, plan), state)
        function = self.built(self.given.choice._replace(layout=layout)).function
        shardings = jax.tree.broadcast(shardings_of(function.mesh, function.specs(state)[0]), state)
        return jax.tree.map(lambda x, own: x.update(sharding=own), state, shardings)

    def _traced(self, choice: Choice) -> tuple[jax.stages.Traced, Report]:
        return self.built(choice).function.trace(self.state_for(choice.layout), *self.given[1:3])

    def _buffers(self, choice: Choice) -> list[estimate.Buffer]:
        traced, report = self.traced(choice)
        if not report.is_split:
            return estimate.at_peak(traced.jaxpr)
        mapped = (
            x for eqn in traced.jaxpr.eqns if has(eqn, Trait.PLACES) for x in inner_jaxprs(eqn)
        )
        return estimate.at_peak(max(mapped, key=lambda jaxpr: len(open_jaxpr(jaxpr).eqns)))

    def _compiled(self, choice: Choice) -> jax.stages.Compiled:
        if not self.together:
            return compiled_alone(self.traced(choice)[0], self.options.mesh)
        self.agree_on(choice)
        return lowered(self.traced(choice)[0]).compile()  # JAX keeps it for the call.

    def agree_on(self, choice: Choice) -> None:
        """Raises on all processes unless they have the same program, so that none of them hangs."""
        self.built(choice).function.report(self.state_for(choice.layout), *self.given[1:3])

    def _arguments(self, layout: Any) -> dict[str, int]:
        state, batch, extra, _ = self.given
        params, opt_state = state_bytes(self.plan(layout), self.optimizer, state.params)
        copies = 1 if self.built(self.given.choice).function.options["donate"] else 2
        inputs = _bytes(batch) // self.options.mesh.size + _bytes((extra, state.model_state))
        return {
            "parameters": copies * params,
            "optimizer state": copies * opt_state,
            "inputs": inputs,
        }

    def stored(self, plan: Choice) -> int:
        return sum(self.arguments(plan.layout).values())

    def _temporary(self, plan: Choice) -> float:
        is_added = plan.accumulate != self.options.accumulate
        if is_added and not self.traced(self.given.choice)[1].summary.may_accumulate:
            return math.inf
        try:
            is_split = self.traced(plan)[1].is_split
        except Refusal:
            if plan == self.given.choice:
                raise
            return math.inf
        if (
            not is_split
            and plan != self.given.choice
            and self.traced(self.given.choice)[1].is_split
        ):
            return math.inf  # The rewriting failed, and plain `jit` would be slower for nothing.
        return estimate.total(self.buffers(plan)) / (1 if is_split else self.options.mesh.size)

    def _peak(self, plan: Choice) -> float:
        try:
            own: float = peak_bytes(self.compiled(plan))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            own = math.inf  # Autotuning had no room for one kernel's operands.
        return max(host.all_gather_object(own)) if self.together else own

    def seconds(self, plan: Choice) -> float:
        assert self.cluster
        own = play(parse(self.compiled(plan).as_text() or ""), self.cluster).step
        return max(host.all_gather_object(own)) if self.together else own

    def rivals(self, plan: Choice) -> list[list[Choice]]:
        if not self.cluster:  # Without a model of the time, nothing could tell which is faster.
            return []
        return ladders.rivals(self.options, plan, self.given.choice.layout, self.rows)

    def memory(self, choice: Choice) -> dict[str, int]:
        """The peak by kind. XLA gives the total, and activations are what the rest leaves."""
        kinds = self.arguments(choice.layout)
        peak = self.peak(choice)
        peak = peak if math.isfinite(peak) else self.stored(choice) + self.temporary(choice)
        left = max(0, int(peak) - self.stored(choice))
        gradients = min(left, gradient_bytes(self.plan(choice.layout)))
        return kinds | {"gradients": gradients, "activations": left - gradients}


def without_shardings(tree: PyTree) -> PyTree:
    """The shapes of arrays or tracers."""
    return jax.tree.map(lambda x: without_sharding(jax.typeof(x)), tree)


def _bytes(tree: PyTree) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(without_shardings(tree)))
