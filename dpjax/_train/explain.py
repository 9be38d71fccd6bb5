"""What a step sends, as planned and as compiled."""

import dataclasses
from collections.abc import Sequence

import jax
from jax.sharding import Mesh

from dpjax._collectives.hlo import Collective, compiled_collectives
from dpjax._train.program import Report


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as a table."""

    _devices: str
    _report: Report
    _collectives: tuple[Collective, ...]

    def __repr__(self) -> str:
        buckets = [
            (str(number), str(b.dtype), str(len(b.leaves)), f"{b.nbytes:,}", self._holds(b.leaves))
            for number, b in enumerate(self._report.buckets)
        ]
        compiled = [(c.kind, f"{c.nbytes:,}") for c in self._collectives]
        return "\n\n".join(
            [
                f"A step on {self._devices}",
                _table(("bucket", "dtype", "leaves", "bytes", "holds"), buckets),
                _table(("compiled collective", "bytes"), compiled),
            ]
        )

    def _holds(self, leaves: Sequence[int]) -> str:
        first, last = (self._report.names[leaves[i]] for i in (0, -1))
        return first if len(leaves) == 1 else f"{first} ... {last}"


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
