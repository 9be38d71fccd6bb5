"""What a step sends, as planned and as compiled."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from dpjax._collectives.hlo import Collective, compiled_collectives, overlapped
from dpjax._collectives.sums import WIRES
from dpjax._data.batch import Batch
from dpjax._train.program import Report
from dpjax._train.sending import Sent
from dpjax._train.state import TrainState
from dpjax._trees import PyTree


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as a table."""

    _devices: str
    _report: Report
    _collectives: tuple[Collective, ...]

    def __repr__(self) -> str:
        buckets = [_planned(number, sent) for number, sent in enumerate(self._report.sent)]
        compiled = [
            (c.kind, _times(c.times, c.nbytes), c.scope.removeprefix("dpjax_"), _beside(c))
            for c in self._collectives
        ]
        share = f"{overlapped(self._collectives):.0%} of the summed bytes travel beside compute."
        return "\n\n".join(
            [
                f"A step on {self._devices}",
                _table(("bucket", "dtype", "leaves", "bytes", "algorithm", "holds"), buckets),
                _table(("compiled collective", "bytes", "of", "beside"), compiled),
                *self._report.notes,
                *([share] if any(c.beside is not None for c in self._collectives) else []),
            ]
        )


def _planned(number: int, sent: Sent) -> tuple[str, ...]:
    bucket, names = sent.bucket, sent.names
    dtype = np.dtype(WIRES.get(bucket.way.wire or "", bucket.dtype))
    nbytes = bucket.nbytes // bucket.dtype.itemsize * dtype.itemsize
    holds = names[0] if len(names) == 1 else f"{names[0]} ... {names[-1]}"
    return (
        str(number),
        str(dtype),
        str(len(names)),
        _times(sent.times, nbytes),
        sent.algorithm,
        holds,
    )


def _beside(collective: Collective) -> str:
    return "" if collective.beside is None else f"{collective.beside} products"


def _times(times: int, nbytes: int) -> str:
    return f"{nbytes:,}" if times == 1 else f"{times} x {nbytes:,}"


def outline_for(init: Any, state: TrainState, batch: PyTree) -> tuple[TrainState, PyTree]:
    """The shapes of the state that `init` would make for this model, and of the batch's rows."""
    given = state.params, state.model_state, batch.data if isinstance(batch, Batch) else batch
    params, model_state, rows = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(jax.typeof(x).shape, jax.typeof(x).dtype), given
    )
    return jax.eval_shape(lambda p, s: init(p, model_state=s), params, model_state), rows


def explain(traced: jax.stages.Traced, report: Report, mesh: Mesh) -> Explanation:
    text = traced.lower().compile().as_text() or ""
    devices = f"{mesh.size} x {mesh.devices.flat[0].device_kind}"
    return Explanation(devices, report, compiled_collectives(text))


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return f"No {head[0]}s."
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (head, *rows)]
    return "\n".join(lines)
