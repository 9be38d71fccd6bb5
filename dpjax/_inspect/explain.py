"""What `explain` prints: whether a step fits, its memory and its time, and then its tables."""

import collections
import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from dpjax._core.cards import Card
from dpjax._core.sizes import readable
from dpjax._core.state import TrainState
from dpjax._core.topology import Link
from dpjax._core.trees import Path, PyTree
from dpjax._data.batch import Batch
from dpjax._data.rows import as_arrays
from dpjax._inspect.hlo import Collective
from dpjax._inspect.links import Cluster
from dpjax._inspect.timeline import Timeline
from dpjax._jaxpr.atoms import dtype_of, shape_of
from dpjax._jaxpr.source_lines import source_line
from dpjax._memory.estimate import Buffer
from dpjax._reducers.types import BucketRecord

_LEAST_BANDWIDTH = 1e6  # Anything less was meant as GB/s or MB/s.


class LeafRecord(NamedTuple):
    path: Path
    size: int
    reduction: str
    update: str


class StepSummary(NamedTuple):
    leaves: tuple[LeafRecord, ...]
    buckets: tuple[BucketRecord, ...]
    notes: tuple[str, ...]
    may_accumulate: bool = False
    """Whether more micro-batches would leave the results as they are."""


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `Step.explain` returns. It prints as a summary, followed by tables.

    Attributes:
        fits: Whether the step stays within `memory`. It is True where there is no limit.
        peak_bytes: The most memory that the compiled step uses on a device.
        memory: `peak_bytes` by kind: "parameters", "optimizer state", "gradients", "activations",
            and "inputs", which are the batch, `extra` and the rest of the state.
        flops: The FLOPs of one device's products and attention, with what it computes again.
        seconds: The modelled time of a step, or None on CPUs.
        choices: The keywords of `make_train_step` that pin this plan. If no plan fits, they are
            those of the one that needs the least memory.
    """

    fits: bool
    peak_bytes: int
    memory: dict[str, int]
    flops: int
    seconds: float | None
    choices: dict[str, Any]
    _verdict: str
    _largest: tuple[Buffer, ...]
    _summary: StepSummary
    _collectives: tuple[Collective, ...]
    _timeline: Timeline | None

    def _work(self) -> str:
        text = f"Each device does {self.flops:.3g} FLOPs in a step"
        if not self._timeline or not self.seconds:
            return text + "."
        card = self._timeline.cluster.card
        return (
            f"{text}, in a modelled {1e3 * self.seconds:,.1f} ms. That is a utilisation of "
            f"{self.flops / self.seconds / card.flops:.0%} of the {card.name}'s 16-bit peak."
        )

    def __repr__(self) -> str:
        groups = collections.defaultdict(list)
        for leaf in self._summary.leaves:
            groups[leaf.reduction, leaf.update].append(leaf)
        plan = [
            (*kind, str(len(own)), f"{sum(x.size for x in own):,}", _span([x.path for x in own]))
            for kind, own in groups.items()
        ]
        buckets = [
            (str(n), str(b.dtype), str(len(b.names)), _bytes(b), b.algorithm, _span(b.names))
            for n, b in enumerate(self._summary.buckets)
        ]
        head: tuple[str, ...] = ("compiled collective", "bytes", "of")
        compiled: list[tuple[str, ...]] = [
            (c.kind, _bytes(c), c.scope.removeprefix("dpjax_")) for c in self._collectives
        ]
        if timeline := self._timeline:
            waits = (f"{1e3 * timeline.waits.get(c.name, 0):.2f}" for c in self._collectives)
            head += ("exposed ms",)
            compiled = [(*row, wait) for row, wait in zip(compiled, waits, strict=True)]
        return "\n\n".join(
            [
                self._verdict,
                _table(
                    ("memory", "of each device"), [(k, readable(n)) for k, n in self.memory.items()]
                ),
                _table(("largest buffer", "size", "made at"), list(map(described, self._largest))),
                self._work(),
                _table(("reduction", "update", "leaves", "parameters", "paths"), plan),
                _table(("bucket", "dtype", "leaves", "bytes", "algorithm", "holds"), buckets),
                _table(head, compiled),
                *self._summary.notes,
                *([_modelled(timeline, self._collectives)] if timeline else []),
            ]
        )


def _modelled(timeline: Timeline, collectives: Sequence[Collective]) -> str:
    def ms(seconds: float) -> str:
        return f"{1e3 * seconds:,.2f} ms"

    exposed = ms(timeline.exposed)
    hidden = f", {timeline.hidden:.0%} hidden" if collectives else ""
    if worst := max(collectives, key=lambda c: timeline.waits.get(c.name, 0), default=None):
        owner = f" in {worst.scope}" if worst.scope else ""
        if worst.name in timeline.waits:
            exposed += f", most of all behind the {worst.kind}{owner}"
    rows = {
        "step": ms(timeline.step),
        "compute": ms(timeline.compute),
        "communication": ms(timeline.communication) + hidden,
        "exposed": exposed,
        "sent by each GPU": f"{timeline.sent_bytes / 1e6:,.1f} MB",
    }
    if timeline.cluster.hosts > 1:
        rows["leaving each host"] = f"{timeline.host_bytes / 1e6:,.1f} MB"
    if timeline.open_loops:
        rows["loops of unknown length"] = f"{len(timeline.open_loops)}, counted as one round each"
    title = f"A model of {_described(timeline.cluster)}, not a measurement:"
    width = max(map(len, rows))
    return "\n".join([title, *(f"{name:{width}}  {text}" for name, text in rows.items())])


def _described(cluster: Cluster) -> str:
    gpus = f"{cluster.gpus_per_host} x {cluster.card.name}"
    if cluster.hosts > 1:
        return f"{cluster.hosts} hosts whose {gpus} share {cluster.network / 1e9:g} GB/s"
    if cluster.bandwidth:
        return f"{gpus} that each send {cluster.bandwidth / 1e9:g} GB/s"
    return f"{gpus} in one host"


def _span(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} ... {names[-1]}"


def _bytes(line: BucketRecord | Collective) -> str:
    return f"{line.nbytes:,}" if line.times == 1 else f"{line.times} x {line.nbytes:,}"


def outline_for(init: Any, state: TrainState, batch: PyTree) -> tuple[TrainState, PyTree]:
    """The shapes of the state that `init` would make for this model, and of the batch's rows."""
    data = batch.data if isinstance(batch, Batch) else as_arrays(batch, "batch")
    given = state.params, state.model_state, data
    params, model_state, rows = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(jax.typeof(x).shape, jax.typeof(x).dtype), given
    )
    return jax.eval_shape(lambda p, s: init(p, model_state=s), params, model_state), rows


def cluster_of(link: Link, card: Card, bandwidth: Any) -> Cluster | None:
    """The cluster to model, with the user's `bandwidth` checked. CPUs have none."""
    if not link.gpu:
        if bandwidth is not None or card.name != "H100":
            raise ValueError(
                "bandwidth and card are for the model of a step on GPUs. Pass gpus= too."
            )
        return None
    if bandwidth is None:
        return Cluster(card, link.devices, link.per_host)
    if not isinstance(bandwidth, numbers.Real) or not float(bandwidth) >= _LEAST_BANDWIDTH:
        raise ValueError(
            f"bandwidth={bandwidth!r} is not valid. Pass the bytes a second that one host can "
            f"send, at least {_LEAST_BANDWIDTH:g}: for 400 Gbit/s, 50e9."
        )
    return Cluster(card, link.devices, link.per_host, float(bandwidth))


def described(buffer: Buffer) -> tuple[str, str, str]:
    """The buffer's type, its size, and the user's line that makes it."""
    kind = f"{dtype_of(buffer.var).name}{list(shape_of(buffer.var))}"
    return (
        kind,
        readable(buffer.nbytes),
        source_line(buffer.eqn) or f"dpjax ({buffer.eqn.primitive.name})",
    )


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return f"No {head[0]}s."
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (head, *rows)]
    return "\n".join(lines)
