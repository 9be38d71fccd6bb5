"""A per-device function, compiled over a mesh and callable on any form of batch.

SPMD means single program, multiple data: under `shard_map`, every device runs the same function on
its own rows. XLA hangs or mixes up collectives if processes compile different programs, so before a
program first runs, all compare their options, shapes and a checksum of its text.

A *variant* is the program for one set of shapes, and for the numbers of real rows that it is right
for. Its *report* is what tracing it found out. If the function cannot be split, the variant is the
same function on global arrays, under plain `jit`.
"""

import dataclasses
import functools
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax import host
from dpjax._core.agreement import checksum
from dpjax._core.errors import CannotSplit, NeedsNoMesh
from dpjax._core.topology import AXIS
from dpjax._core.trees import PyTree, describe, map_named
from dpjax._data.batch import Batch, fill_padding, local_blocks
from dpjax._data.rows import count_rows
from dpjax._data.same_rows import SameRows
from dpjax._data.shard import RowCounts, to_batch
from dpjax._execute import in_flight, started
from dpjax._execute.per_device import lowered, per_device, while_mapped
from dpjax._execute.replicate import digest, refuse_donated
from dpjax._execute.xla_options import compiler_options, for_program, safe_for
from dpjax._fallback.policy import lowering_failure
from dpjax._host.exchange import agree
from dpjax._jaxpr.interpret import constants, outside_mesh
from dpjax._jaxpr.work import flops
from dpjax._loss.padding import UNKNOWN_COUNT, PaddingHazard, refuse_padding
from dpjax._loss.row_values import refuse_other_rows, without_padding
from dpjax._runtime import activity
from dpjax._runtime.compat import is_tracing, lowering_with_two_meshes, tracing_a_loss
from dpjax._runtime.mesh import by_rows, replicated, shardings_of, using

_NOTHING = nullcontext()
_SAME_PROGRAM = (
    "Every process must run the same step. If only the program differs, the loss or the optimizer "
    "holds a constant that depends on the rank, such as a seed, a learning rate or an array made "
    "from this process's data. Pass such values in the batch, or use ctx.key. Code that loops over "
    "a set needs the same PYTHONHASHSEED in every process."
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Report:
    """What tracing found out, returned beside the results."""

    hazards: tuple[PaddingHazard, ...] = ()
    warnings: tuple[str, ...] = ()
    holds_for: Callable[[int], bool] | None = None
    """Whether the program is right for another number of real rows. None if it is for no other."""
    summary: Any = None
    """Data for whoever built the function, such as what `explain` prints."""
    carried: int | None = None
    """The number of rows for which it reads `PerRow` values from the model state."""
    lists_rows: bool = False
    """Whether the function's results hold `PaddedRows`."""
    reads_key: bool = False
    """Whether the function draws from `ctx.key`, where that was asked."""
    is_split: bool = True
    """Whether it runs under `shard_map`, and not under plain `jit`."""
    xla_options: dict[str, Any] | None = None
    """The compiler options that suit this program, if the function's do not."""


class Call(NamedTuple):
    """The arguments of a body: one device's parts of them, or under plain `jit` all."""

    state: PyTree
    batch: Batch
    extra: PyTree
    real_rows: int | None
    """The global batch's number of real rows, or None if that is not known while tracing."""
    shapes: PyTree
    """The global shapes of `state`."""


Specs = tuple[PyTree, PyTree]
"""How the state and the results are split, as prefixes of them."""


class _OtherState(Exception):
    """A variant was given a state that it was not traced for."""


class _Variant:
    """The program for one set of shapes, with what tracing it found out."""

    def __init__(
        self,
        function: "SpmdFunction",
        specs: Specs,
        state: Any,
        count: int | None,
        why: CannotSplit | None = None,
    ) -> None:
        """Builds the jitted program.

        With `why`, it goes straight to the fallback, and does not try to split the function.
        """
        mesh, (given, results) = function.mesh, specs
        self.state, self.count, self.report, self.name = state, count, Report(), ""
        self.shardings = shardings_of(mesh, given)
        self.flops: Callable[[], float] = float
        self.has_two_meshes = not all(isinstance(x, P) for x in jax.tree.leaves(given))

        def dpjax_step(state: PyTree, batch: Batch, extra: PyTree = None) -> PyTree:
            if signature(state) != self.state:
                raise _OtherState
            count_rows(dataclasses.replace(batch, position=None), "batch")
            whole = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)

            def run(state: PyTree, batch: Batch, extra: PyTree) -> tuple[PyTree, Report]:
                return function.body(Call(state, fill_padding(batch), extra, count, whole))

            @tracing_a_loss(AXIS)
            def body(*args: Any) -> tuple[PyTree, Report]:
                with suppress(NeedsNoMesh):
                    return run(*args)
                return outside_mesh(run, *args)

            reason = why
            try:
                if not reason:
                    mapped = per_device(body, mesh, (given, P(AXIS), P()), (results, P()))
                    out, self.report = mapped(state, batch, extra)
            except CannotSplit as error:
                reason = error
            if reason:  # Outside the handler, so that an error of the user's is shown by itself.
                with using(mesh), tracing_a_loss(AXIS):
                    call = Call(state, batch, extra, count, whole)
                    out, self.report = function.fallback(call, reason)
            function.warn_once(self.report)
            with using(mesh):
                return function.finish(out, state, batch)

        def jits(options: dict[str, Any], *shardings: Any) -> tuple[Any, Any]:
            outermost = jax.jit(
                dpjax_step,
                in_shardings=shardings,
                out_shardings=shardings_of(mesh, results),
                donate_argnums=(0,) if function.options.get("donate") else (),
                compiler_options=options,
            )
            # Only the outermost jit may have options. Inside the user's, values may be typed with
            # a mesh whose axes are Explicit.
            return outermost, jax.jit(lambda *args: dpjax_step(*jax.device_put(args, shardings)))

        self._jits, self._shardings = jits, (self.shardings, by_rows(mesh), replicated(mesh))
        self.compile_with(function.compiler_options)

    def compile_with(self, options: dict[str, Any]) -> None:
        """Makes the `jit`s anew with these compiler options. JAX keeps the trace."""
        self.jits = {count: self._jits(options, *self._shardings[:count]) for count in (2, 3)}

    def jit(self, args: tuple[Any, ...]) -> Any:
        outermost, nested = self.jits[len(args)]
        return nested if is_tracing() else outermost


class SpmdFunction:
    """`body` on every device, with the batch split by rows, or else `fallback` on all of it."""

    def __init__(
        self,
        body: Callable[[Call], tuple[PyTree, Report]],
        fallback: Callable[[Call, CannotSplit], tuple[PyTree, Report]],
        mesh: Mesh,
        *,
        options: Mapping[str, Any],
        loss: Callable[[PyTree], jax.Array] | None = None,
        specs: Callable[[PyTree], Specs] = lambda _: (P(), P()),
        xla_options: dict[str, Any] | None = None,
        finish: Callable[[PyTree, PyTree, Batch], PyTree] = lambda results, *_: results,
    ) -> None:
        """Keeps the functions, and traces nothing yet.

        `options` must be the same on all processes. `loss` picks a small result to watch.

        `finish(results, state, batch)` runs on global arrays, after either `body` or `fallback`.
        """
        self.body, self.fallback, self.finish = body, fallback, finish
        self.mesh, self.options, self._loss = mesh, options, loss
        default = compiler_options(mesh.devices.flat[0].platform)
        self.compiler_options = default if xla_options is None else xla_options
        self.specs = specs
        self._variants: dict[Any, dict[int | None, _Variant]] = {}
        """The variants, by the arguments' shapes and then by the number of real rows."""
        self._latest: dict[Any, _Variant] = {}
        self._warned: set[str] = set()
        self._compiled_cuts: set[int] = set()
        self._rows = by_rows(mesh)
        self._is_limited = in_flight.needs_limit(mesh)
        self.sizes: RowCounts | None = {}
        self._same_rows = SameRows(by_row=False)

    def __call__(
        self, state: PyTree, batch: PyTree, extra: PyTree = None, count: int | None = None
    ) -> tuple[PyTree, Report]:
        """Runs the function, and returns its results and its report.

        With `count`, it runs the program for that many real rows, whatever the batch has.
        """
        # Keep this short: it runs with cold CPU caches, and shows in a step of a few ms.
        if is_tracing():
            args = _arguments(state, self.place(batch), extra)
            with using(self.mesh):
                variant = self._variant(args, self._real_rows(args[1]))
                results = variant.jit(args)(*args)
                self._refuse_padding(variant.report, args[1])
            return self._finished(results, variant.report, args[1])
        if type(batch) is not Batch or getattr(batch.mask, "sharding", None) is not self._rows:
            batch = self.place(batch)
        args, count = _arguments(state, batch, extra), count or self._real_rows(batch)
        key = signature(args[1:]), count
        # Reading a state's shapes takes too long for every step, so the last ones are assumed.
        if latest := self._latest.get(key):
            try:
                return self._run(latest, args)
            except Exception:
                if signature(state) == latest.state:
                    raise
        variant = self._latest[key] = self._agreed(args, count)
        return self._run(variant, args)

    def stand_in_for(self, other: "SpmdFunction") -> None:
        """Shares what `other` has seen of the batches, and the warnings that it has given."""
        self.sizes, self._same_rows, self._warned = other.sizes, other._same_rows, other._warned

    def report(self, state: PyTree, batch: Batch, extra: PyTree) -> Report:
        """The report of the program that a call would run. Every process asks for it."""
        return self._agreed(_arguments(state, batch, extra), self._real_rows(batch)).report

    def check(self, state: PyTree, batch: Batch, extra: PyTree) -> None:
        """Raises what a call would raise about this batch. `state` may be shapes."""
        with using(self.mesh):
            self._refuse_padding(self.report(state, batch, extra), batch)

    def _real_rows(self, batch: Batch) -> int | None:
        """The number of real rows that the program must be right for, or None if tracing hides it.

        A batch without any counts as full.
        """
        rows = batch.mask.shape[0]
        if not self.options["global_batch"]:
            return rows
        if batch._real is not None:
            return sum(batch._real) or rows
        if is_tracing():
            return None
        own = sum(int(mask.sum()) for mask in local_blocks(batch.mask).values())
        return sum(host.all_gather_object(own) if self.mesh.is_multi_process else [own]) or rows

    def _run(self, variant: _Variant, args: tuple[Any, ...]) -> tuple[PyTree, Report]:
        if variant.report.hazards or variant.report.carried:
            with using(self.mesh):
                self._refuse_padding(variant.report, args[1])
        if self._loss:
            activity.enter(variant.name)
        try:
            lowering = lowering_with_two_meshes() if variant.has_two_meshes else _NOTHING
            with self._own_mesh(), lowering:
                results = variant.jits[len(args)][0](*args)
        except BaseException as error:
            if self._loss:
                activity.failed(error)
            if isinstance(error, RuntimeError | ValueError):
                _explain_refusal(error, args[0], variant)
            raise
        if self._loss:
            activity.running(loss := self._loss(results))
            started.announce(results, variant.flops, self.mesh)
            if self._is_limited:
                in_flight.limit(loss)
        return self._finished(results, variant.report, args[1])

    def _finished(self, results: PyTree, report: Report, batch: Batch) -> tuple[PyTree, Report]:
        if report.lists_rows:
            with using(self.mesh):
                results = without_padding(results, batch, self.mesh, self._compiled_cuts)
        return results, report

    def place(self, batch: PyTree) -> Batch:
        return to_batch(batch, self.mesh, sizes=self.sizes, same_rows=self._same_rows)

    def trace(
        self, state: PyTree, batch: PyTree, extra: PyTree = None
    ) -> tuple[jax.stages.Traced, Report]:
        """Traces the program for these arguments, and returns it with its report.

        One process may call it alone, so a count that only others know is taken as full.
        """
        batch = self.place(batch)
        args = _arguments(state, batch, extra)
        is_readable = batch._real is not None or getattr(batch.mask, "is_fully_addressable", False)
        count = self._real_rows(batch) if is_readable or is_tracing() else batch.mask.shape[0]
        # In the context of the call, so that one trace serves both.
        with self._own_mesh():
            variant = self._variant(args, count)
            return variant.jit(args).trace(*args), variant.report

    def _variant(self, args: tuple[Any, ...], count: int | None) -> _Variant:
        """A variant that is right for these shapes and this number of real rows, new if need be."""
        known = self._variants.setdefault((signature(args[0]), signature(args[1:])), {})
        if count in known:
            return known[count]
        others = (x for x in dict.fromkeys(known.values()) if count and x.count)
        variant = next((x for x in others if self.holds_for(x.report, count)), None)
        known[count] = variant or self._new_variant(args, count)
        return known[count]

    def _new_variant(self, args: tuple[Any, ...], count: int | None) -> _Variant:
        make = functools.partial(_Variant, self, self.specs(args[0]), signature(args[0]), count)
        variant = make()
        traced = variant.jit(args).trace(*args)
        if (
            variant.report.is_split
            and self.options["global_batch"]
            and (why := lowering_failure(traced))
        ):
            variant = make(why)
            traced = variant.jit(args).trace(*args)
        sharing = 1 if variant.report.is_split else self.mesh.size
        variant.flops = functools.cache(lambda: flops(traced.jaxpr) / sharing)
        given = self.compiler_options
        # For the function, and not only this variant, since users pass them to their own `jit`.
        self.compiler_options = safe_for(given, traced.jaxpr)
        # The options keep buckets apart, and plain `jit` needs XLA to combine its collectives.
        options = {}
        if variant.report.is_split:
            own = variant.report.xla_options
            options = safe_for(own, traced.jaxpr) if own else self.compiler_options
            options = for_program(options, traced.jaxpr)
        if options != given:
            variant.compile_with(options)
        return variant

    def holds_for(self, report: Report, count: Any) -> bool:
        """Whether a program is right for `count` real rows. That takes a trace, and no compile."""
        return report.holds_for is not None and while_mapped(self.mesh, report.holds_for, count)

    def _own_mesh(self) -> AbstractContextManager[Any]:
        return _NOTHING if jax.sharding.get_abstract_mesh().empty else using(self.mesh)

    def warn_once(self, report: Report) -> None:
        for text in report.warnings:
            # Each number of rows may have another reason for plain `jit`, and one is enough.
            topic = text if report.is_split else "plain jit"
            if topic not in self._warned:
                warnings.warn(text, stacklevel=2)
                self._warned.add(topic)
        if report.hazards:
            self.sizes = None  # A short batch may divide evenly, and then must not be padded.

    def _refuse_padding(self, report: Report, batch: Batch) -> None:
        if report.hazards:
            refuse_padding(report.hazards, batch, self.mesh, self.options.get("accumulate", 1))
        if report.carried:
            refuse_other_rows(report.carried, batch, self.mesh)
        if (report.holds_for is None or report.lists_rows) and batch._real is None and is_tracing():
            refuse_padding([UNKNOWN_COUNT], batch, self.mesh, 1)

    def _agreed(self, args: tuple[Any, ...], count: int | None) -> _Variant:
        """The variant to run, once all processes are known to have the same program."""
        shapes = signature(args[0]), signature(args[1:])
        # Each process may have traced other variants by itself, but all have agreed on the same.
        for variant in dict.fromkeys(self._variants.get(shapes, {}).values()):
            if variant.name and (variant.count == count or self.holds_for(variant.report, count)):
                return variant
        terms = {"call": "step"} | {name: repr(value) for name, value in self.options.items()}

        def prepare() -> dict[str, str]:
            with self._own_mesh():
                variant = self._variant(args, count)
                traced, report = variant.jit(args).trace(*args), variant.report
            if self.mesh.is_multi_process:
                terms.update(describe(traced.args_info[0][0], "state"))
                terms.update(describe(args[1], "batch") | describe(args[2:], "extra"))
                terms["compiler options"] = repr(self.compiler_options)
                terms["bucket plan"] = checksum(repr(getattr(report.summary, "buckets", ())))
                terms["program"] = fingerprint(traced)
            return terms

        agree(prepare, _SAME_PROGRAM)
        variant = self._variants[shapes][count]
        variant.name = f"step #{terms.get('program')}"
        return variant


def _arguments(state: PyTree, batch: Batch, extra: PyTree) -> tuple[Any, ...]:
    """The program's arguments.

    `extra` is left out if it is None, so that a lowered step takes two.
    """
    return (state, batch) if extra is None else (state, batch, extra)


def fingerprint(traced: jax.stages.Traced) -> str:
    # JAX may pass a large constant as a hidden argument, which leaves it out of the text.
    found = [x for x in constants(traced.jaxpr) if _is_whole_array(x)]
    digests = {key: digest(x) for key, x in {id(x): x for x in found}.items()}
    return checksum(lowered(traced).as_text() + "".join(digests[id(x)] for x in found))


def _is_whole_array(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer):  # Left in a library's parameters, and never run.
        return False
    if isinstance(x, jax.Array):
        return x.is_fully_addressable or x.is_fully_replicated
    return isinstance(x, np.ndarray)


def signature(tree: PyTree) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    types = (x if isinstance(x, jax.Array) else jax.typeof(x) for x in leaves)
    return structure, *[(x.shape, x.dtype) for x in types]


def _explain_refusal(error: Exception, state: PyTree, variant: _Variant) -> None:
    """Raises a better error if JAX refused the state. One from running the step stays as it is."""
    if "same buffer twice" in str(error):
        error.add_note("The state holds one array twice. Copy it with jnp.copy.")
    # After any failed run the state has been donated, so that alone says nothing.
    if re.search("has been deleted|deleted or donated", str(error).partition("\n")[0]):
        refuse_donated(state)
    if signature(state) == variant.state:
        _refuse_misplaced(state, variant.shardings)


def _refuse_misplaced(state: PyTree, shardings: PyTree) -> None:
    def check(name: str, x: Any, wanted: jax.NamedSharding) -> None:
        if getattr(x, "committed", False) and not x.sharding.is_equivalent_to(wanted, x.ndim):
            raise ValueError(
                f"{name} has the sharding {x.sharding}, and this step needs {wanted}. Pass a "
                "state from the init that came with this step."
            )

    map_named(check, state, "state", jax.tree.broadcast(shardings, state))
