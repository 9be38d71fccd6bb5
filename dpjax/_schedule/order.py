"""Placing each collective of a step where compute can hide it.

Nothing in the backward pass needs a weight's gradient, so XLA puts those off, and starts a
collective only as early as NVLink would need. Here the order is fixed by ties (see `graph.py`):

1. The backward pass is cut into *stages*, each at a *kernel* such as a matrix product. As soon as a
   bucket's gradients exist, they are tied to the next stage. XLA starts the bucket's first
   *transfer*, or collective, there.
2. Its later transfers are tied to later stages, by a simulation of the link (see `link.py`).
3. After the backward pass, parameters are updated in the order that their buckets arrive, beside
   the transfers that are still under way.
4. Before a transfer starts, the oldest one is waited for, so that few are ever in flight.

For three layers, where each bucket takes an all-to-all and an all-gather, with `|` for a tie:

    compute   layer 3 | layer 2      | layer 1      | update 3     | update 2     | update 1
    link              | all-to-all 3 | all-gather 3 | all-gather 2 | all-gather 1 |
                                       all-to-all 2   all-to-all 1
"""

import collections
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core

from dpjax._core.dtypes import is_inexact
from dpjax._core.topology import Link
from dpjax._core.trees import PyTree
from dpjax._execute.xla_options import MOST_IN_FLIGHT
from dpjax._jaxpr import primitives
from dpjax._jaxpr.atoms import is_ref, shape_of
from dpjax._jaxpr.primitives import Trait, has
from dpjax._schedule.early_sums import with_early_sums
from dpjax._schedule.graph import Graph, Node, Value, inputs_of, run, sources, tie
from dpjax._schedule.link import SimulatedLink, duration, has_collectives

Transfers = frozenset[Node]
_NONE: Transfers = frozenset()
_SCOPES = ("dpjax_bucket", "dpjax_shards")
"""The named scopes whose collectives are placed. The loss's own are part of its compute."""
_WINDOW = max(1, MOST_IN_FLIGHT - 1)
"""The most transfers in flight. One place is left for a weight's gather, or the loss's own sum."""
_SHARE_OF_BACKWARD = 0.7
"""The share of the backward pass that the simulated link takes.

The rest is slack: ties exist only between stages.
"""
_LOOKAHEAD = 0.25
"""A transfer that would be ready within this much of a stage starts before it, and not after."""


def scheduled(fn: Callable[[], PyTree], link: Link, in_loop: bool = False) -> PyTree:
    """`fn()`, with the same values, and with its transfers beside its compute."""
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)()
    if in_loop:
        graph = Graph(jaxpr, primitives.is_plain_call)
    else:  # Here XLA would merge an inlined `jax.checkpoint` with the forward pass.
        graph = Graph(with_early_sums(jaxpr), _is_jit)
    schedule = _Schedule(graph, link)
    _beside_backward_pass(schedule, in_loop)
    _Updates(schedule, graph.results).run()
    return jax.tree.structure(shapes).unflatten(graph.finish())


class _Schedule:
    """What each node depends on, and how far the transfers have come."""

    def __init__(self, graph: Graph, link: Link) -> None:
        self.nodes, self.link = graph.nodes, SimulatedLink(link)
        self.waiting = list(filter(_is_transfer, graph.nodes))
        """The transfers that have not started."""
        self.open: list[Node] = []
        """The transfers that have started, and that nothing is tied to wait for."""
        self.transfers = frozenset(self.waiting)
        self.needs: dict[Node, Transfers] = {}
        """The transfers that a node depends on."""
        self.due: dict[Node, int] = {}
        """For each node, the number of the model's last kernel that it needs, or 0 if none."""
        for node in graph.nodes:
            # Most nodes share their set with an operand, which keeps this from being quadratic.
            sets = {id(x): x for x in map(self.up_to, node.after) if x}.values()
            self.needs[node] = next(iter(sets)) if len(sets) == 1 else _NONE.union(*sets)
            inherited = max((self.due[x] for x in node.after), default=0)
            is_own = _is_kernel(node.eqn) and not self.needs[node]
            self.due[node] = node.number if is_own else inherited

    def up_to(self, node: Node) -> Transfers:
        """The transfers that `node` depends on, with the node itself if it is a transfer."""
        return self.needs[node] | {node} if node in self.transfers else self.needs[node]

    def ready(self, ahead: float = 0, before: float = math.inf) -> list[Node]:
        """The transfers that can start within the time `ahead`, and before that node's number."""
        self.link.receive(ahead)
        arrived = frozenset(self.link.arrived)
        ready = [x for x in self.waiting if self.due[x] < before and self.needs[x] <= arrived]
        return ready[: _WINDOW - len(self.link.in_flight)]

    def start(self, transfers: list[Node], tied_to: list[Value]) -> None:
        # XLA counts a transfer as in flight until its result is read, which for a gradient is after
        # the backward pass. So the oldest ones are waited for here, when they should have arrived.
        needed = _NONE.union(*(self.needs[transfer] for transfer in transfers))
        self.open = [transfer for transfer in self.open if transfer not in needed] + transfers
        ended, self.open = self.open[:-_WINDOW], self.open[-_WINDOW:]
        operands = [value for transfer in transfers for value in transfer.operands]
        tie([*operands, *(value for transfer in ended for value in transfer.results), *tied_to])
        run(transfers)
        self.waiting = [transfer for transfer in self.waiting if not transfer.has_run]
        self.link.send(transfers)


class _Stage(NamedTuple):
    kernel: Node
    entry: list[Value]
    """What the transfers that start before it are tied to."""
    time: float = 0


def _beside_backward_pass(schedule: _Schedule, in_loop: bool) -> None:
    # In a loop, the gradients of the round before need no kernel of this one.
    schedule.start([x for x in schedule.ready() if not schedule.due[x]], [])
    stretch: list[_Stage] = []
    for stage in _stages(schedule):
        stretch.append(stage)
        if stage.kernel.eqn.primitive is lax.scan_p and has_collectives(stage.kernel.eqn):
            _beside_stages(schedule, stretch, sum(x.time for x in stretch[:-1]), last_chance=True)
            stretch = []
    _beside_stages(schedule, stretch, sum(x.time for x in stretch), last_chance=in_loop)


def _beside_stages(
    schedule: _Schedule, stages: list[_Stage], time: float, last_chance: bool
) -> None:
    """Spreads transfers over `time`.

    A transfer cannot start inside a loop that it is not part of, nor outlast a round of its own.
    Then the last stage is the `last_chance` to hide whatever is left.
    """
    end = stages[-1].kernel.number if stages and last_chance else math.inf
    due = [transfer for transfer in schedule.waiting if schedule.due[transfer] < end]
    schedule.link.spread(due, _SHARE_OF_BACKWARD * time)
    for kernel, entry, length in stages:
        ahead = math.inf if kernel.number == end else _LOOKAHEAD * length
        if ready := schedule.ready(ahead, kernel.number):
            schedule.start(ready, entry)
        schedule.link.clock += length


def _stages(schedule: _Schedule) -> list[_Stage]:
    """Cuts at each kernel that needs the stage before, so that compute lies between ties."""
    # The forward pass ends where the first transfer, that of the loss, can start.
    forward = min((schedule.due[transfer] for transfer in schedule.transfers), default=0)
    stages, since = [], max(forward, 1)
    for node in schedule.nodes:
        if node.number <= forward or schedule.up_to(node):
            continue
        if cotangents := _is_kernel(node.eqn) and [
            value
            for value, var in zip(node.operands, node.eqn.invars, strict=True)
            if value.source and schedule.due[value.source] >= since and _is_float_array(var)
        ]:
            # XLA fuses the operands of a batched product into it, as in attention.
            stages.append(_Stage(node, node.results if _is_batched(node.eqn) else cotangents))
            since = node.number
        if stages:
            stages[-1] = stages[-1]._replace(time=stages[-1].time + duration(node.eqn))
    return stages


class _Updates:
    """Computes the step's results beside the last transfers. An update's time is its size."""

    def __init__(self, schedule: _Schedule, results: list[Value]) -> None:
        self.schedule, self.link = schedule, schedule.link
        needs = {value: schedule.up_to(value.source) for value in results if value.source}
        self.left = {value: transfers for value, transfers in needs.items() if transfers}
        """The results that are not computed yet, with the transfers that they need."""
        self.previous = [value for value, transfers in needs.items() if not transfers]
        """What the next update must wait for."""
        self.used = _NONE
        """The transfers that updates have waited for."""

    def run(self) -> None:
        schedule = self.schedule
        if held := self.held_back():
            schedule.waiting = [transfer for transfer in schedule.waiting if transfer not in held]
            self.until_all_arrive(usable=frozenset(self.link.arrived))
            schedule.waiting = held
            self.previous += [value for x in self.link.arrived[-1:] for value in x.results]
        self.until_all_arrive(usable=schedule.transfers)

    def held_back(self) -> list[Node]:
        """The transfers of the largest bucket that is left, if the others should go before it.

        They should if most updates wait for them, as a stack's wait for the last layer of its scan.
        Those updates can then hide the large bucket, which is usually an embedding.
        """
        schedule = self.schedule
        if not (firsts := [x for x in schedule.waiting if not schedule.needs[x]]):
            return []
        largest = max(firsts, key=self.link.load)
        now, then = frozenset(self.link.arrived), schedule.transfers - {largest}
        if self.time_with(then) <= 2 * self.time_with(now):
            return []
        return [transfer for transfer in schedule.waiting if largest in schedule.up_to(transfer)]

    def possible_with(self, transfers: Transfers) -> list[Value]:
        return [value for value, needs in self.left.items() if needs <= transfers]

    def time_with(self, transfers: Transfers) -> int:
        return _size(self.possible_with(transfers))

    def until_all_arrive(self, usable: Transfers) -> None:
        """Sends all that is waiting, beside the updates that need only the `usable` transfers."""
        schedule, link = self.schedule, self.link
        link.spread(schedule.waiting, self.time_with(frozenset(link.arrived)))
        while True:
            ready = schedule.ready()
            if unused := [x for x in link.arrived if x in usable and x not in self.used]:
                self.update_after(unused[0])
            elif ready or link.in_flight:  # There is nothing to compute until more arrives.
                schedule.start(ready, self.previous)
                link.wait()
            else:
                return

    def update_after(self, transfer: Node) -> None:
        self.used |= {transfer}
        # Results of one shape, such as a parameter and its moments, may share a kernel.
        by_shape = collections.defaultdict(list)
        for value in self.possible_with(self.used):
            by_shape[value.shape].append(value)
            del self.left[value]
        arrival = transfer.results  # Tied to the first update, so that XLA waits for it no sooner.
        for shape, updated in by_shape.items():
            if (ready := self.schedule.ready()) or arrival:
                old = [value for value in inputs_of(updated) if value.shape == shape]
                self.schedule.start(ready, self.previous + old + arrival)
                self.previous, arrival = [], []
            run(sources(updated))
            self.link.clock += _size(updated)
            self.previous += updated


def _is_jit(eqn: core.JaxprEqn) -> bool:
    return has(eqn, Trait.PLAIN_CALL)


def _is_transfer(node: Node) -> bool:
    communicates = primitives.is_collective(node.eqn) and bool(node.operands)
    is_exchange = sums_at_use(node.eqn, lax.all_to_all_p)
    return is_exchange or (communicates and any(scope in node.scope for scope in _SCOPES))


def sums_at_use(eqn: core.JaxprEqn, collective: core.Primitive) -> bool:
    """Whether the equation is that collective, in the sum of a sharded parameter's gradient."""
    return eqn.primitive is collective and "dpjax_param_grads" in str(eqn.source_info.name_stack)


def _is_kernel(eqn: core.JaxprEqn) -> bool:
    """Whether the equation's operands are in memory anyway, so that a tie prevents no fusion."""
    return has(eqn, Trait.SLOW) or primitives.is_plain_call(eqn)


def _is_batched(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive is lax.dot_general_p and any(eqn.params["dimension_numbers"][1])


def _is_float_array(var: Any) -> bool:
    return bool(shape_of(var)) and not is_ref(var) and is_inexact(var.aval)


def _size(values: list[Value]) -> int:
    return sum(value.nbytes for value in values)
