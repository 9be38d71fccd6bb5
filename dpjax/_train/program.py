"""A per-device function, compiled over a mesh and callable on any form of batch."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax._agreement import checksum
from dpjax._data.batch import Batch, fill_padding
from dpjax._data.rows import count_rows
from dpjax._data.shard import RowCounts, to_batch
from dpjax._host.exchange import agree
from dpjax._train.jaxprs import constants
from dpjax._train.padding import Blind, refuse_padding
from dpjax._train.sending import Sent
from dpjax._train.state import digest
from dpjax._trees import PyTree, describe, named_leaves
from dpjax._world import activity
from dpjax._world.compat import is_tracing
from dpjax._world.join import AXIS
from dpjax._world.mesh import by_rows, shardings_of, using
from dpjax._world.options import compiler_options

_NOTHING = nullcontext()
_SAME_PROGRAM = (
    "Every process must run the same step. If only the program differs, the loss or the optimizer "
    "holds a constant that depends on the rank, such as a seed, a learning rate or an array made "
    "from this process's data. Pass such values in the batch, or use ctx.key."
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Report:
    """What tracing found out, returned beside the results."""

    blind: tuple[Blind, ...] = ()
    sent: tuple[Sent, ...] = ()
    warnings: tuple[str, ...] = ()


Specs = tuple[PyTree, PyTree]
"""How the state and the results are split, as prefixes of them."""
REPLICATED: Specs = P(), P()


class Program:
    """`body(state, batch) -> (results, Report)`, with `batch` split by rows."""

    def __init__(
        self,
        body: Callable[[PyTree, Batch], tuple[PyTree, Report]],
        mesh: Mesh,
        *,
        options: Mapping[str, Any],
        loss: Callable[[PyTree], jax.Array] | None = None,
        specs: Specs | Callable[[PyTree], Specs] = REPLICATED,
    ) -> None:
        """`options` must be the same on all processes. `loss` picks a small result to watch."""
        self.mesh, self._body, self._options, self._loss = mesh, body, options, loss
        self.compiler_options = compiler_options(mesh.devices.flat[0].platform)
        self._specs = specs
        self._jits: dict[Any, tuple[Any, Any]] = {}
        self._reports: dict[Any, Report] = {}
        self._ready: dict[Any, tuple[str, bool]] = {}
        self._rows = by_rows(mesh)
        self._sizes: RowCounts | None = {}

    def _jitted(self, state: PyTree) -> tuple[Any, Any]:
        """The program as the outermost `jit`, and for use inside the user's."""
        key = None
        if callable(self._specs):
            leaves, structure = jax.tree.flatten(state)
            key = structure, *[getattr(x, "shape", ()) for x in leaves]
        if key not in self._jits:
            self._jits[key] = self._jit(*self._specs(state) if key else self._specs)  # type: ignore[misc, operator]
        return self._jits[key]

    def _jit(self, given: PyTree, results: PyTree) -> tuple[Any, Any]:
        # With check_vma, JAX would sum each gradient by itself, and refuse ordinary scans.
        specs: Any = {"in_specs": (given, P(AXIS)), "out_specs": (results, P()), "check_vma": False}

        @functools.partial(jax.shard_map, mesh=self.mesh, **specs)
        def mapped(state: PyTree, batch: Batch) -> tuple[PyTree, Report]:
            return self._body(state, fill_padding(batch))

        def dpjax_step(state: PyTree, batch: Batch) -> PyTree:
            count_rows(batch, "batch")
            out, report = mapped(state, batch)
            self._record(_signature(batch), report)
            return out

        shardings = shardings_of(self.mesh, given), self._rows
        outermost = jax.jit(
            dpjax_step,
            in_shardings=shardings,
            out_shardings=shardings_of(self.mesh, results),
            donate_argnums=(0,) if self._options.get("donate") else (),
            compiler_options=self.compiler_options,
        )
        # Only the outermost jit may have options. Inside the user's, values may be typed with a
        # mesh whose axes are Explicit.
        return outermost, jax.jit(lambda *args: dpjax_step(*jax.device_put(args, shardings)))

    def __call__(self, state: PyTree, batch: PyTree) -> PyTree:
        # This runs with cold caches, after every step: each line shows in a step of a few ms.
        if is_tracing():
            batch = self.place(batch)
            with using(self.mesh):
                results = self._jitted(state)[1](state, batch)
                self._refuse_padding(_signature(batch), batch)
            return results
        if type(batch) is not Batch or getattr(batch.mask, "sharding", None) is not self._rows:
            batch = self.place(batch)
        signature = _signature(batch)
        ready = self._ready.get(signature)
        if ready is None:
            name = self._agree(state, batch)
            ready = self._ready[signature] = name, bool(self._reports[signature].blind)
        if ready[1]:
            with using(self.mesh):
                self._refuse_padding(signature, batch)
        if self._loss:
            activity.enter(ready[0])
        try:
            with self._own_mesh():
                results = self._jitted(state)[0](state, batch)
        except (RuntimeError, ValueError) as error:
            if "same buffer twice" in str(error):
                error.add_note("The state holds one array twice. Copy it with jnp.copy.")
            if "harding" in str(error):
                error.add_note("Pass a state from the init that came with this step.")
            refuse_donated(state)
            raise
        if self._loss:
            activity.running(self._loss(results))
        return results

    def place(self, batch: PyTree) -> Batch:
        return to_batch(batch, self.mesh, sizes=self._sizes)

    def trace(self, state: PyTree, batch: PyTree) -> tuple[jax.stages.Traced, Report]:
        batch = self.place(batch)
        # In the context of the call, so that one trace serves both.
        with self._own_mesh():
            return self._jitted(state)[0].trace(state, batch), self._reports[_signature(batch)]

    def _own_mesh(self) -> AbstractContextManager[Any]:
        return _NOTHING if jax.sharding.get_abstract_mesh().empty else using(self.mesh)

    def _record(self, signature: Any, report: Report) -> None:
        given = {text for earlier in self._reports.values() for text in earlier.warnings}
        self._reports[signature] = report
        for text in report.warnings:
            if text not in given:
                warnings.warn(text, stacklevel=2)
        if report.blind:  # A short batch may divide evenly, and then must not be padded.
            self._sizes = None

    def _refuse_padding(self, signature: Any, batch: Batch) -> None:
        if blind := self._reports[signature].blind:
            refuse_padding(blind, batch, self.mesh, self._options.get("accumulate", 1))

    def _agree(self, state: PyTree, batch: Batch) -> str:
        """Checks that all processes are about to run one program, and returns a name for it."""
        terms = {"call": "step"} | {name: repr(value) for name, value in self._options.items()}

        def prepare() -> dict[str, str]:
            traced, report = self.trace(state, batch)
            if self.mesh.is_multi_process:
                terms.update(describe(traced.args_info[0][0], "state") | describe(batch, "batch"))
                terms["compiler options"] = repr(self.compiler_options)
                terms["bucket plan"] = checksum(repr(report.sent))
                terms["program"] = _fingerprint(traced)
            return terms

        agree(prepare, _SAME_PROGRAM)
        return f"step #{terms.get('program')}"


def _fingerprint(traced: jax.stages.Traced) -> str:
    # JAX may pass a large constant as a hidden argument, which leaves it out of the text.
    found = [x for x in constants(traced.jaxpr) if _is_whole_array(x)]
    digests = {key: digest(x) for key, x in {id(x): x for x in found}.items()}
    return checksum(traced.lower().as_text() + "".join(digests[id(x)] for x in found))


def _is_whole_array(x: Any) -> bool:
    if isinstance(x, jax.Array):
        return x.is_fully_addressable or x.is_fully_replicated
    return isinstance(x, np.ndarray)


def _signature(batch: Batch) -> Any:
    leaves, structure = jax.tree.flatten(batch)
    return structure, *[(x.shape, x.dtype) for x in leaves]


def refuse_donated(state: PyTree) -> None:
    for name, x in named_leaves(state, "state").items():
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.is_deleted():
            raise RuntimeError(
                f"{name} was donated to an earlier step, which reused its memory. Go on from the "
                "state that step returned, `state, metrics = step(state, batch)`, or build the "
                "step with donate=False."
            ) from None
