"""Placing each collective of a step where compute can hide it.

Nothing in the backward pass needs a weight's gradient, so XLA puts those off, and starts a
collective only as early as NVLink would need. Here the order is fixed by ties (see `graph.py`):

1. As soon as a bucket's gradients exist, they are tied to the next *kernel*, such as a matrix
   product, of the backward pass. XLA starts the bucket's first *transfer*, or collective, there.
2. Its later transfers are tied to later kernels, by a simulation of the link (see `link.py`).
3. After the backward pass, parameters are updated in the order that their buckets arrive, beside
   the transfers that are still under way.
"""

import collections
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import lax
from jax.extend import core

from dpjax._core.dtypes import is_inexact
from dpjax._core.trees import PyTree
from dpjax._jaxpr import primitives
from dpjax._jaxpr.interpret import shape_of
from dpjax._jaxpr.propagate import union
from dpjax._schedule.graph import Graph, Node, Value, inputs_of, run, sources, tie
from dpjax._schedule.link import SimulatedLink, duration, has_collectives, sent

_TRANSFERS = ("dpjax_bucket", "dpjax_shards")
"""The named scopes whose collectives are placed."""
_SHARE_OF_BACKWARD = 0.7
"""The simulated link takes this much of it. The rest is slack: ties exist only between stages."""
_LOOKAHEAD = 0.25
"""A transfer that would be ready within this much of a stage starts before it, and not after."""


def scheduled(fn: Callable[[], PyTree], in_loop: bool = False) -> PyTree:
    """`fn()`, with the same values, and with its transfers beside its compute."""
    # Outside a loop, XLA would merge an inlined `jax.checkpoint` with the forward pass.
    graph = Graph(fn, primitives.is_plain_call if in_loop else _is_jit)
    schedule = _Schedule(graph)
    schedule.backward_pass()
    schedule.updates()
    return graph.finish()


class _Stage(NamedTuple):
    """A stretch of the backward pass. Transfers can start before it."""

    kernel: Node
    cotangents: list[Value]
    """What the transfers are tied to."""
    time: float = 0


class _Schedule:
    """A set of transfers is held as an integer, with one bit for each."""

    def __init__(self, graph: Graph) -> None:
        self.nodes, self.link = graph.nodes, SimulatedLink()
        self.waiting = list(filter(_is_transfer, graph.nodes))
        self.bits = {node: 1 << i for i, node in enumerate(self.waiting)}
        self.needs: dict[Node, int] = {}
        """The transfers that a node depends on."""
        self.due: dict[Node, int] = {}
        """The number of the last kernel of the backward pass that it needs."""
        for node in graph.nodes:
            self.needs[node] = union(self.needs[x] | self.bits.get(x, 0) for x in node.after)
            inherited = max((self.due[x] for x in node.after), default=0)
            is_own = _is_kernel(node.eqn) and not self.needs[node]
            self.due[node] = node.number if is_own else inherited
        results = {x: self.needs[n] | self.bits.get(n, 0) for x in graph.results if (n := x.source)}
        self.results = {value: needs for value, needs in results.items() if needs}
        """Those that are not computed yet, with the transfers that they need."""
        self.previous = [value for value, needs in results.items() if not needs]
        """What the next update must wait for."""
        self.arrived = self.used = 0

    def backward_pass(self) -> None:
        # The forward pass ends where the first transfer, that of the loss, can start.
        forward = min((self.due[transfer] for transfer in self.waiting), default=0)
        nodes = [x for x in self.nodes if x.number > forward and not self.needs[x]]
        stretch: list[_Stage] = []
        self.start(self.ready(before=1), [])  # In a loop, the gradients of the round before.
        for stage in self.stages([x for x in nodes if x not in self.bits], max(forward, 1)):
            stretch.append(stage)
            # Nothing can be started from inside a loop, so what is ready is sent before it.
            if stage.kernel.eqn.primitive is lax.scan_p and has_collectives(stage.kernel.eqn):
                self.beside(stretch, sum(x.time for x in stretch[:-1]), stage.kernel.number)
                stretch = []
        self.beside(stretch, sum(x.time for x in stretch), math.inf)

    def beside(self, stages: list[_Stage], time: float, end: float) -> None:
        """Runs `stages`, and in their first `time` sends what is ready before node number `end`."""
        self.link.spread([x for x in self.waiting if self.due[x] < end], _SHARE_OF_BACKWARD * time)
        for stage in stages:
            if ready := self.ready(_LOOKAHEAD * stage.time, stage.kernel.number):
                self.start(ready, stage.cotangents)
            self.link.clock += stage.time

    def stages(self, nodes: list[Node], since: int) -> list[_Stage]:
        """Cuts at each kernel that needs the stage before, so that compute lies between ties."""
        stages = []
        for node in nodes:
            if cotangents := _is_kernel(node.eqn) and [
                value
                for value, var in zip(node.operands, node.eqn.invars, strict=True)
                if value.source and self.due[value.source] >= since and _is_float_array(var)
            ]:
                # XLA fuses the operands of a batched product into it, as in attention.
                stages.append(_Stage(node, node.results if _is_batched(node.eqn) else cotangents))
                since = node.number
            if stages:
                stages[-1] = stages[-1]._replace(time=stages[-1].time + duration(node.eqn))
        return stages

    def updates(self) -> None:
        if held := self.held_back():
            self.waiting = [transfer for transfer in self.waiting if transfer not in held]
            self.update_beside_transfers(usable=self.arrived)
            self.waiting = held
            self.previous += [value for x in self.link.arrived[-1:] for value in x.results]
        self.update_beside_transfers(usable=~0)

    def held_back(self) -> list[Node]:
        """The transfers of the largest bucket that is left, if the others should go before it.

        They should if most updates wait for them, as a stack's wait for the last layer of its scan.
        Those updates can then hide the large bucket, which is usually an embedding.
        """
        firsts = [transfer for transfer in self.waiting if not self.needs[transfer]]
        if not firsts:
            return []
        bit = self.bits[max(firsts, key=lambda transfer: sent(transfer.eqn))]
        held = [x for x in self.waiting if (self.needs[x] | self.bits[x]) & bit]
        return held if self.update_time(~bit) > 2 * self.update_time(self.arrived) else []

    def update_time(self, transfers: int) -> int:
        """Of the updates that need no other transfers."""
        return _size([value for value, needs in self.results.items() if not needs & ~transfers])

    def update_beside_transfers(self, usable: int) -> None:
        """Until all that is waiting has arrived. Updates may need only the `usable` transfers."""
        link = self.link
        link.spread(self.waiting, self.update_time(self.arrived))
        while True:
            ready = self.ready()
            unused = next((x for x in link.arrived if self.bits[x] & usable & ~self.used), None)
            if not (ready or link.in_flight or unused):
                return
            if unused is None:  # There is nothing to compute until more arrives.
                self.start(ready, self.previous)
                link.wait()
                continue
            self.used |= self.bits[unused]
            # Results of one shape, such as a parameter and its moments, may share a kernel.
            by_shape = collections.defaultdict(list)
            for value in [x for x, needs in self.results.items() if not needs & ~self.used]:
                by_shape[value.shape].append(value)
                del self.results[value]
            for number, (shape, updated) in enumerate(by_shape.items()):
                if (ready := self.ready()) or not number:
                    old = [value for value in inputs_of(updated) if value.shape == shape]
                    self.start(ready, self.previous + old + unused.results * (not number))
                    self.previous = []
                run(sources(updated))
                link.clock += _size(updated)
                self.previous += updated

    def ready(self, ahead: float = 0, before: float = math.inf) -> list[Node]:
        """The transfers that can start within the time `ahead`, and before that node's number."""
        self.arrived |= union(self.bits[transfer] for transfer in self.link.receive(ahead))
        due = (transfer for transfer in self.waiting if self.due[transfer] < before)
        return [transfer for transfer in due if not self.needs[transfer] & ~self.arrived]

    def start(self, transfers: list[Node], others: list[Value]) -> None:
        tie([*(value for transfer in transfers for value in transfer.operands), *others])
        run(transfers)
        self.waiting = [transfer for transfer in self.waiting if not transfer.has_run]
        self.link.send(transfers)


def _is_jit(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in primitives.PLAIN_CALLS


def _is_transfer(node: Node) -> bool:
    communicates = primitives.is_collective(node.eqn) and bool(node.operands)
    return communicates and any(scope in node.scope for scope in _TRANSFERS)


def _is_kernel(eqn: core.JaxprEqn) -> bool:
    """Whether its operands are in memory anyway, so that a tie on one prevents no fusion."""
    return eqn.primitive.name in primitives.KERNELS or primitives.is_plain_call(eqn)


def _is_batched(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive is lax.dot_general_p and any(eqn.params["dimension_numbers"][1])


def _is_float_array(var: Any) -> bool:
    return bool(shape_of(var)) and not primitives.is_ref(var) and is_inexact(var.aval)


def _size(values: list[Value]) -> int:
    return sum(value.nbytes for value in values)
