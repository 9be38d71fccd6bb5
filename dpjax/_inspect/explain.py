"""A step's plan, its buckets and its compiled collectives, as tables."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from dpjax._core.state import TrainState
from dpjax._core.trees import Path, PyTree
from dpjax._data.batch import Batch
from dpjax._inspect.hlo import Collective, compiled_collectives, overlapped
from dpjax._reducers.types import BucketRecord


class LeafRecord(NamedTuple):
    path: Path
    size: int
    reduction: str
    update: str


class StepSummary(NamedTuple):
    leaves: tuple[LeafRecord, ...]
    buckets: tuple[BucketRecord, ...]
    notes: tuple[str, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as tables."""

    _devices: str
    _summary: StepSummary
    _collectives: tuple[Collective, ...]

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
        compiled = [
            (c.kind, _bytes(c), c.scope.removeprefix("dpjax_"), _beside(c))
            for c in self._collectives
        ]
        share = f"{overlapped(self._collectives):.0%} of the reduced bytes overlap with compute."
        return "\n\n".join(
            [
                f"A step on {self._devices}",
                _table(("reduction", "update", "leaves", "parameters", "paths"), plan),
                _table(("bucket", "dtype", "leaves", "bytes", "algorithm", "holds"), buckets),
                _table(("compiled collective", "bytes", "of", "overlaps"), compiled),
                *self._summary.notes,
                *([share] if any(c.beside is not None for c in self._collectives) else []),
            ]
        )


def _span(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} ... {names[-1]}"


def _beside(collective: Collective) -> str:
    return "" if collective.beside is None else f"{collective.beside} products"


def _bytes(line: BucketRecord | Collective) -> str:
    return f"{line.nbytes:,}" if line.times == 1 else f"{line.times} x {line.nbytes:,}"


def outline_for(init: Any, state: TrainState, batch: PyTree) -> tuple[TrainState, PyTree]:
    """The shapes of the state that `init` would make for this model, and of the batch's rows."""
    given = state.params, state.model_state, batch.data if isinstance(batch, Batch) else batch
    params, model_state, rows = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(jax.typeof(x).shape, jax.typeof(x).dtype), given
    )
    return jax.eval_shape(lambda p, s: init(p, model_state=s), params, model_state), rows


def explain(traced: jax.stages.Traced, summary: StepSummary, mesh: Mesh) -> Explanation:
    text = traced.lower().compile().as_text() or ""
    devices = f"{mesh.size} x {mesh.devices.flat[0].device_kind}"
    return Explanation(devices, summary, compiled_collectives(text))


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return f"No {head[0]}s."
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (head, *rows)]
    return "\n".join(lines)
