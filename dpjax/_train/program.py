"""A per-device function, compiled over a mesh and callable on any form of batch."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from dpjax._collectives.plan import Bucket
from dpjax._data.batch import Batch, fill_padding
from dpjax._data.rows import count_rows
from dpjax._data.shard import Sizes, to_batch
from dpjax._train.padding import Blind, refuse_padding
from dpjax._trees import PyTree, named_leaves
from dpjax._world.compat import is_tracing
from dpjax._world.join import AXIS
from dpjax._world.mesh import by_rows, replicated, using
from dpjax._world.options import compiler_options


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Report:
    """What tracing found out, returned beside the results."""

    blind: tuple[Blind, ...] = ()
    buckets: tuple[Bucket, ...] = ()
    names: tuple[str, ...] = ()
    """The names of the leaves that `buckets` counts."""
    warnings: tuple[str, ...] = ()


class Program:
    """`body(state, batch) -> (results, Report)`, with `state` replicated and `batch` split."""

    def __init__(
        self,
        body: Callable[[PyTree, Batch], tuple[PyTree, Report]],
        mesh: Mesh,
        *,
        accumulate: int = 1,
        donate: bool = False,
        results: P = P(),  # noqa: B008
    ) -> None:
        def dpjax_step(state: PyTree, batch: Batch) -> tuple[PyTree, Report]:
            return body(state, fill_padding(batch))

        # With check_vma, JAX would sum each gradient by itself, and refuse ordinary scans.
        mapped = jax.shard_map(
            dpjax_step, mesh=mesh, in_specs=(P(), P(AXIS)), out_specs=results, check_vma=False
        )
        self.mesh, self._accumulate = mesh, accumulate
        self.compiler_options = compiler_options(mesh.devices.flat[0].platform)
        shardings = replicated(mesh), by_rows(mesh)
        # Only the outermost jit may have options. Inside the user's, values may be typed with a
        # mesh whose axes are Explicit.
        self._nested = jax.jit(lambda *args: mapped(*jax.device_put(args, shardings)))
        self._outermost = jax.jit(
            mapped,
            in_shardings=shardings,
            out_shardings=NamedSharding(mesh, results),
            donate_argnums=(0,) if donate else (),
            compiler_options=self.compiler_options,
        )
        self._reports: dict[Any, Report] = {}
        self._sizes: Sizes | None = {}

    def __call__(self, state: PyTree, batch: PyTree) -> PyTree:
        jitted = self._nested if is_tracing() else self._outermost
        batch = self.place(batch)
        with using(self.mesh):
            if blind := self._report(jitted, state, batch).blind:
                refuse_padding(blind, batch, self.mesh, self._accumulate)
            try:
                return jitted(state, batch)[0]
            except (RuntimeError, ValueError):
                refuse_donated(state)
                raise

    def place(self, batch: PyTree) -> Batch:
        return to_batch(batch, self.mesh, sizes=self._sizes)

    def trace(self, state: PyTree, batch: PyTree) -> jax.stages.Traced:
        batch = self.place(batch)
        with using(self.mesh):
            return self._outermost.trace(state, batch)

    def _report(self, jitted: Any, state: PyTree, batch: Batch) -> Report:
        leaves, structure = jax.tree.flatten(batch)
        signature = (structure, *((x.shape, x.dtype) for x in leaves))
        if signature not in self._reports:
            count_rows(batch, "batch")
            report = jitted.trace(state, batch).out_info[1]
            given = {text for earlier in self._reports.values() for text in earlier.warnings}
            self._reports[signature] = report
            for text in report.warnings:
                if text not in given:
                    warnings.warn(text, stacklevel=4)
            if report.blind:  # A short batch may divide evenly, and then must not be padded.
                self._sizes = None
        return self._reports[signature]


def refuse_donated(state: PyTree) -> None:
    for name, x in named_leaves(state, "state").items():
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.is_deleted():
            raise RuntimeError(
                f"{name} was donated to an earlier step, which reused its memory. Go on from the "
                "state that step returned, `state, metrics = step(state, batch)`, or build the "
                "step with donate=False."
            ) from None
