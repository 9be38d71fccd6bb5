"""Running a function over every row of a dataset exactly once."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpjax import host
from dpjax._core.checks import check_global_batch
from dpjax._core.per_row import put_back, without_rows
from dpjax._core.state import TrainState
from dpjax._core.trees import PyTree, named_leaves
from dpjax._data.batch import Batch, local_blocks
from dpjax._data.rows import row_types
from dpjax._data.stream import Stream
from dpjax._execute.inference import PREDICTING, SCORING, Task, compiled
from dpjax._execute.replicate import keeping_shards, mesh_of, on_mesh, placed_extra, refuse_donated
from dpjax._execute.row_results import RowResults
from dpjax._execute.spmd_function import Report
from dpjax._execute.summaries import RESULT
from dpjax._loss.means import Mean, either, is_mean
from dpjax._runtime.mesh import by_rows, using
from dpjax._sharded.interpret import Gatherer

# How many batches the devices may be ahead of the host, which reads only results that old.
_SUMS_AHEAD = 256
_ROWS_AHEAD = 2
# The most that `evaluate` joins into one batch, padding included.
_MOST_ROWS_AT_ONCE = 2**17
_MOST_BYTES_AT_ONCE = 2**30
_IN_BATCHES = "Return one value for each row, build the result from sums, or pass one batch."


def evaluate(
    fn: Callable[..., Any],
    state: PyTree,
    batches: Iterable[PyTree],
    *,
    global_batch: bool = True,
    extra: PyTree = None,
) -> dict[str, Any]:
    """What `fn` gives on the whole dataset as one batch, on every process.

    Sums, means and extremes are added up batch by batch. For any other result without rows, such as
    a median, the batches are joined into one, of at most 131,072 rows and 1 GiB. If there is no
    such result, rows that see other rows see those of their own batch.

    Args:
        fn: `fn(params, batch[, ctx])`, returning a dict. Per-row values and `(values, weight)`
            pairs are averaged. Anything else is written as for one device: a count, a maximum, a
            confusion matrix. A `PerRow` comes back row by row. A loss function works too. Pass the
            same function object each time: as with `jax.jit`, a new one compiles anew.
        state: A `TrainState`, or parameters.
        batches: From `batches` or `shard_batches`.
        global_batch: As for `make_train_step`.
        extra: What `fn` gets as `ctx.extra`.

    Returns:
        Python numbers, and NumPy arrays. A mean whose weights sum to zero is NaN.

    Example:
        >>> data = dpjax.batches(np.array([1, 0, 0, 0, 0]), 4)
        >>> dpjax.evaluate(lambda params, x: {"accuracy": x == 1, "hits": x.sum()}, None, data)
        {'accuracy': 0.2, 'hits': 1}
    """
    run = _Run(SCORING, fn, state, global_batch, extra)
    placed = run.place(batches)
    first = list(itertools.islice(placed, 2))
    placed, spans = itertools.chain(first, placed), False
    if len(first) > 1:
        summary = run.report(first[0]).summary
        spans = summary.spans_batches
        if summary.needs_one_batch:
            placed = iter([run.joined(placed, summary.needs_one_batch)])
    del first
    totals, reports, listed = None, dict[Report, None](), RowResults()
    for mask, (sums, per_row), report in run.over(placed, any_count=spans):
        summary, is_first = report.summary, totals is None
        reports[report] = None
        if not is_first:
            _refuse_if_not_additive(reports)
        if per_row:
            listed.add(per_row, mask)
        own = jax.tree.map(_over_devices, summary.ops, sums)
        totals = own if is_first else _combined(summary.ops, totals, own)
    everyone: list[Any] = host.all_gather_object(totals)
    means, terms, rows = functools.reduce(functools.partial(_combined, summary.ops), everyone)
    if spans and rows and not all(run.function.holds_for(x, int(rows)) for x in reports):
        raise ValueError(
            f"fn does something else on all {rows} rows than on a batch of them, so its batches "
            f"cannot be added up. {_IN_BATCHES}"
        )
    finished, *others = (x.summary.finish(run.given, run.extra, terms, rows) for x in reports)
    for other in others:
        pairs = zip(named_leaves(finished, RESULT).items(), jax.tree.leaves(other), strict=True)
        for (name, a), b in pairs:
            if not np.allclose(a, b, rtol=1e-5, atol=0, equal_nan=True):
                raise ValueError(f"{name} depends on the shape of the rows. {_ONE_SHAPE}")
    results = either(jax.tree.map(_divided, means, is_leaf=is_mean), finished, np.nan)
    if per_row:
        results = put_back(without_rows(results), listed.joined(""), bare=True)
    return jax.tree.map(lambda x: np.asarray(x) if np.ndim(x) else np.asarray(x).item(), results)


def predict(
    fn: Callable[..., Any],
    state: PyTree,
    batches: Iterable[PyTree],
    *,
    global_batch: bool = True,
    extra: PyTree = None,
) -> PyTree:
    """`fn`'s per-row outputs as NumPy arrays, in data order, each row once, on every process.

    The arguments are those of `evaluate`, but `fn` returns any pytree of per-row arrays. The order
    from `shard_batches` is batch by batch, and by rank within a batch. Further axes that differ
    between batches are padded to the longest, with the batches' `pad` and `pad_side`, or zeros.

    Example:
        >>> dpjax.predict(lambda w, x: w * x, 2.0, dpjax.batches(np.arange(5), 4))
        array([0., 2., 4., 6., 8.], dtype=float32)
    """
    run, results = _Run(PREDICTING, fn, state, global_batch, extra), RowResults()
    padders: list[Any] = []

    def placed() -> Iterator[Batch]:
        for batch in run.place(batches):
            padders[:] = [batch._padder]
            yield batch

    for mask, (_, outputs), _ in run.over(placed()):
        results.add(outputs, mask)
    return results.joined(RESULT, *padders)


_ONE_SHAPE = "Pad the rows of all batches to one shape, or return per-row values."
_UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def _refuse_if_not_additive(reports: Iterable[Report]) -> None:
    """A later batch may need another program than the first, whose results could be added up."""
    for report in reports:
        if name := report.summary.needs_one_batch:
            raise ValueError(f"{name} needs all rows at once for some batches. {_IN_BATCHES}")


def _over_devices(op: str, x: jax.Array) -> np.ndarray:
    own = np.concatenate(list(local_blocks(x).values()))
    # In 64 bits on the host: float32 stops counting at 2**24.
    wide = np.result_type(own, np.int64 if own.dtype.kind in "biu" else np.float64)
    return _UFUNCS[op].reduce(own.astype(wide))


def _combined(ops: PyTree, a: PyTree, b: PyTree) -> PyTree:
    if jax.tree.map(np.shape, a) != jax.tree.map(np.shape, b):
        raise ValueError(f"fn's results or its sums over rows differ in shape. {_ONE_SHAPE}")
    return jax.tree.map(lambda op, a, b: _UFUNCS[op](a, b), ops, a, b)


def _divided(mean: Mean) -> np.ndarray:
    return mean.total / mean.weight if mean.weight else np.full(np.shape(mean.total), np.nan)


class _Run:
    def __init__(
        self, task: Task, fn: Callable[..., Any], state: PyTree, global_batch: Any, extra: PyTree
    ) -> None:
        refuse_donated(state)
        if not isinstance(state, TrainState):
            state = TrainState(state, None, None, None, None)  # type: ignore[arg-type]
        mesh = mesh_of(state)
        params, dims, shards = keeping_shards(mesh, state.params)
        self.given = {"params": params} | on_mesh(
            mesh, model_state=state.model_state, key=state.key
        )
        self.given["step"] = np.int32(0) if state.step is None else state.step
        self.extra = placed_extra(mesh, extra)
        fn = fn if isinstance(fn, Hashable) else functools.partial(fn)
        gatherer = Gatherer(dims, shards) if shards > 1 else Gatherer()
        self.function = compiled(task, fn, mesh, gatherer, check_global_batch(global_batch))

    def place(self, batches: Iterable[PyTree]) -> Iterator[Batch]:
        if isinstance(batches, Mapping | Batch) or hasattr(batches, "shape"):
            raise TypeError(
                f"batches is a {type(batches).__name__}. Pass dpjax.batches(data, batch_size), "
                "dpjax.shard_batches(loader), or a list of batches."
            )
        batches = batches._for_evaluation() if isinstance(batches, Stream) else batches
        return map(self.function.place, batches)

    def report(self, batch: Batch) -> Report:
        return self.function.report((self.given, np.uint32(0), np.uint32(0)), batch, self.extra)

    def joined(self, batches: Iterable[Batch], name: str) -> Batch:
        """All `batches` as one, for the result `name`."""
        kept, rows, nbytes = list[Batch](), 0, 0
        for batch in batches:
            kept.append(batch)
            rows += batch.mask.shape[0]
            nbytes += sum(x.nbytes for x in jax.tree.leaves(batch.data))
            if rows > _MOST_ROWS_AT_ONCE or nbytes > _MOST_BYTES_AT_ONCE:
                raise ValueError(
                    f"{name} needs the whole dataset as one batch, and evaluate joins at most "
                    f"{_MOST_ROWS_AT_ONCE:,} rows and {_MOST_BYTES_AT_ONCE >> 30} GiB. "
                    + _IN_BATCHES
                )
            if row_types(batch.data) != row_types(kept[0].data):
                raise ValueError(f"{name} needs the whole dataset as one batch. {_ONE_SHAPE}")
        mesh = self.function.mesh
        with using(mesh):
            join = jax.jit(_concatenated, out_shardings=by_rows(mesh))
            return Batch(*join([(batch.data, batch.mask) for batch in kept]))

    def over(
        self, batches: Iterable[Batch], any_count: bool = False
    ) -> Iterator[tuple[Any, PyTree, Report]]:
        """Each batch's mask, results and report, once some later ones have been started.

        With `any_count`, the caller checks the programs against the whole dataset's number of rows.
        """
        started: deque[tuple[Any, PyTree, Report]] = deque()
        start: Any = np.uint32(0)
        for number, batch in enumerate(batches):
            given = self.given, np.uint32(number), start
            count = batch.mask.shape[0] if any_count else None
            started.append((batch.mask, *self.function(given, batch, self.extra, count)))
            real = batch.mask if batch._real is None else np.array(batch._real)
            start = start + real.sum(dtype=np.uint32)
            _, (_, per_row), _ = started[-1]
            if len(started) > (_ROWS_AHEAD if jax.tree.leaves(per_row) else _SUMS_AHEAD):
                yield started.popleft()
        if not started:
            raise ValueError("batches is empty. A generator can be used only once: make a new one.")
        yield from started


def _concatenated(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *trees)
