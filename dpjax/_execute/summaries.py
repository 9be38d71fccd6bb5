"""How the host turns the sums of an evaluation's batches into its results."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax._core.checks import narrow
from dpjax._core.per_row import take_out
from dpjax._core.placement import Split
from dpjax._core.trees import PyTree, named_leaves
from dpjax._execute.per_device import per_device
from dpjax._execute.xla_options import compiler_options
from dpjax._jaxpr import overflow
from dpjax._loss.decide import Assembly
from dpjax._loss.means import Mean, is_mean
from dpjax._loss.sums import TracedLoss
from dpjax._loss.types import Context, is_pair
from dpjax._partition.rows.parts import Term
from dpjax._partition.shards.gatherer import Gatherer
from dpjax._runtime.mesh import topology_of, using

RESULT = "the result"
OVERFLOW = (
    "fn computes a total over the dataset, or a value from one, that does not fit its dtype. "
    "Convert integers with .astype(float) before they are summed or multiplied, cast to a wider "
    "dtype, or set JAX_ENABLE_X64=1."
)


class Devices(NamedTuple):
    mesh: Mesh
    gatherer: Gatherer

    def specs(self, given: dict[str, PyTree]) -> dict[str, PyTree]:
        specs = dict.fromkeys(given, P())
        if not self.gatherer.is_needed:
            return specs
        topology = topology_of(self.mesh, self.gatherer.shards)
        own = (P() if dim is None else Split(dim).spec(topology) for dim in self.gatherer.dims)
        return specs | {"params": jax.tree.structure(given["params"]).unflatten(own)}

    @property
    def xla_options(self) -> dict[str, Any]:
        shards = self.gatherer.shards if self.gatherer.is_needed else None
        return compiler_options(self.mesh.devices.flat[0].platform, shards)


@dataclasses.dataclass(frozen=True, eq=False)
class Summary:
    """How to finish one program's sums: a tree of `Mean`s, a list of terms and a count of rows."""

    ops: PyTree
    """How each of the sums combines over devices and batches."""
    finish: Callable[[PyTree, PyTree, list[Any], Any], PyTree]
    """Computes the results that are not means.

    It takes the state, `extra`, the terms' totals and the count.
    """
    needs_one_batch: str | None = None
    """The name of a result without rows that cannot be put together from batches."""
    spans_batches: bool = False
    """Whether it has results without rows, and no row sees another on the way to any result."""
    has_collectives: bool = False
    """Whether the function has collectives of its own, and so runs only under `shard_map`."""
    divisors: dict[str, tuple[float, ...]] = dataclasses.field(default_factory=dict)
    """For each result that joins means of different sizes, their entries for each row."""


def named(out: Any, has_loss: bool) -> dict[str, Any]:
    """An `Output`'s loss and metrics, as `evaluate` returns them."""
    return {"loss": out.loss, **out.metrics} if has_loss else out.metrics


def by_entries(means: PyTree, loss: TracedLoss) -> PyTree:
    """`means`, weighted so that `x.mean()` counts a batch by its entries, and not by its rows."""
    results = named(loss.fn.results, loss.fn.results.loss is not None)

    def one(mean: Mean | None, result: Any) -> Mean | None:
        if mean is None or is_pair(result) or len(result.entries) != 1:
            return mean
        return Mean(*(x * result.entries[0] for x in mean))

    return jax.tree.map(one, means, results, is_leaf=lambda x: x is None or is_mean(x))


def totals_of(terms: list[Term], like: list[Any]) -> list[np.ndarray]:
    """The host's sums of `terms`, for the devices. Integers have the dtypes of `like`."""

    def one(term: Term, like: Any) -> np.ndarray:
        if term.estimate is None:
            return narrow("a total", np.asarray(term.value))
        # If the total fits, this cast also undoes any wrapping of the terms.
        total = np.asarray(term.value).astype(like.dtype)
        if overflow.has_wrapped(total, term.estimate):
            raise ValueError(OVERFLOW)
        return total

    return list(map(one, terms, like))


def of_split(loss: TracedLoss, means: PyTree, devices: Devices, ctx: Context) -> Summary:
    fn, has_loss = loss.fn, loss.fn.results.loss is not None
    numbers, sites = sorted(loss.shapes.terms), sorted(fn.reported, key=lambda site: site.number)
    results = named_leaves(named(fn.results, has_loss), RESULT)
    rowless = {name: x for name, x in results.items() if x.assembly is not Assembly.PER_ROW}
    nothing, like = (
        jax.tree.map(lambda _: None, means, is_leaf=is_mean),
        jax.tree.map(lambda _: 0, ctx),
    )

    def on_each_device(given: dict[str, PyTree], extra: PyTree, terms: Any, rows: Any) -> PyTree:
        shared = take_out(given["model_state"], "model_state")[0]
        own = {"model_state": shared, "step": given["step"], "extra": extra}
        totals = dict(zip(numbers, terms, strict=True))
        ctx = dataclasses.replace(like, **own)

        def rest(params: PyTree) -> tuple[PyTree, jax.Array]:
            return overflow.checked(lambda x: fn.finish(params, ctx, *x), (totals, rows))

        out, overflows = devices.gatherer.call(rest, given["params"])
        return named(out, has_loss), overflows

    @jax.jit
    def mapped(given: dict[str, PyTree], *rest: Any) -> PyTree:
        specs = devices.specs(given), P(), P(), P()
        return per_device(on_each_device, devices.mesh, specs, P())(given, *rest)

    def finish(given: PyTree, extra: PyTree, terms: list[Term], rows: Any) -> PyTree:
        if not any(x.assembly is Assembly.FROM_TOTALS for x in rowless.values()):
            return nothing
        totals = totals_of(terms, [loss.shapes.terms[n].value for n in numbers])
        rows = narrow("the number of rows", np.asarray(rows))
        with using(devices.mesh):
            finished, overflows = jax.device_get(mapped(given, extra, totals, rows))
        if overflows:
            raise ValueError(OVERFLOW)
        return finished

    # Batches add up only if no row sees another, and the program completes no sum by itself.
    is_per_batch = any(fn.decision.coupling) or fn.repeats_draws
    from_rows = {name: x for name, x in rowless.items() if x.coupled or (x.fact and x.fact.sites)}
    per_batch = (
        name
        for name, x in from_rows.items()
        if is_per_batch or x.assembly is Assembly.AVERAGE_PER_DEVICE
    )
    # As in `(x - x.mean()) ** 2`. In-batch negatives, which gather rows, are meant to be per batch.
    is_by_sums = any(fn.decision.coupling) and not (fn.decision.gathers or fn.is_per_device)
    from_totals = iter(results if is_by_sums and fn.setting.global_batch else ())
    return Summary(
        (jax.tree.map(lambda _: "sum", means), [site.op for site in sites], "sum"),
        finish,
        next(per_batch, None) or next(from_totals, None),
        spans_batches=bool(rowless) and fn.setting.global_batch and not is_per_batch,
        has_collectives=fn.is_per_device,
        divisors={name: x.entries for name, x in results.items() if len(x.entries) > 1},
    )


def of_whole(means: PyTree, others: PyTree) -> Summary:
    """The `Summary` of a program under plain `jit`.

    Its results without rows are finished already, and travel as the terms.
    """
    leaves, structure = jax.tree.flatten(others)
    dtypes = [x.dtype for x in leaves]

    def finish(given: PyTree, extra: PyTree, terms: list[np.ndarray], rows: Any) -> PyTree:
        return structure.unflatten(x.astype(dtype) for x, dtype in zip(terms, dtypes, strict=True))

    ops = jax.tree.map(lambda _: "sum", means), ["sum"] * len(leaves), "sum"
    return Summary(ops, finish, next(iter(named_leaves(others, RESULT)), None))
