"""Running a function over every row of a dataset exactly once."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dpjax import host
from dpjax._core.checks import check_flag, check_global_batch
from dpjax._core.dtypes import is_key
from dpjax._core.per_row import Rows, put_back, without_rows
from dpjax._core.state import TrainState
from dpjax._core.trees import PyTree, named_leaves
from dpjax._data.batch import Batch, local_blocks
from dpjax._data.rows import row_types
from dpjax._data.shard_batches import shard_batches
from dpjax._data.stream import Stream
from dpjax._data.torch_samplers import is_data_loader
from dpjax._execute.head_and_tail import HeadAndTail, head_and_tail_for
from dpjax._execute.inference import PREDICTING, SCORING, Task, compiled, gatherer_for
from dpjax._execute.replicate import keeping_shards, mesh_of, on_mesh, placed_extra, refuse_donated
from dpjax._execute.row_results import RowOrder, RowResults
from dpjax._execute.spmd_function import Report, signature
from dpjax._execute.summaries import RESULT, Devices
from dpjax._loss.means import Mean, either, is_mean
from dpjax._runtime.mesh import by_rows, using

# How many batches the devices may be ahead of the host, which reads only results that old.
_SUMS_AHEAD = 256
_ROWS_AHEAD = 2
# How much `evaluate` reads before it cuts a function, padding included. If that is the whole
# dataset, the cut is made for its true length, so any use of that length is right.
_ROWS_READ_FIRST = 2**17
_BYTES_READ_FIRST = 2**30
_MOST_BYTES_KEPT = 2**32
_IN_BATCHES = "Return one value for each row, build the result from sums, or pass one batch."
_EMPTY = "batches is empty. A generator can be used only once: make a new one."


def evaluate(
    fn: Callable[..., Any],
    state: PyTree,
    batches: Iterable[PyTree],
    *,
    global_batch: bool = True,
    extra: PyTree = None,
    key: jax.Array | None = None,
) -> dict[str, Any]:
    """What `fn` gives on the whole dataset as one batch, on every process.

    Sums, means and extremes are added up batch by batch. For any other result without rows, such as
    a median, the model runs batch by batch, and the statistic runs once on the per-row values that
    it reads, which may take 4 GiB. If all results are per-row, rows that are compared with single
    other rows, as in-batch negatives are, see those of their own batch. An integer total that
    does not fit its dtype is an error.

    Args:
        fn: `fn(params, batch[, ctx])`, returning a dict. Per-row values and `(values, weight)`
            pairs are averaged. Anything else is written as for one device: a count, a maximum, a
            confusion matrix. A `PerRow` comes back row by row. A loss function works too. Pass the
            same function object each time: as with `jax.jit`, a new one compiles anew.
        state: A `TrainState`, or parameters.
        batches: From `batches` or `shard_batches`.
        global_batch: As for `make_train_step`.
        extra: What `fn` gets as `ctx.extra`.
        key: The first batch's `ctx.key`, the same on every process. The keys of later batches and
            of rows derive from it. Without one, all follow the state's seed and step.

    Returns:
        Python numbers, and NumPy arrays. A mean whose weights sum to zero is NaN.

    Example:
        >>> data = dpjax.batches(np.array([1, 0, 0, 0, 0]), 4)
        >>> dpjax.evaluate(lambda params, x: {"accuracy": x == 1, "hits": x.sum()}, None, data)
        {'accuracy': 0.2, 'hits': 1}
    """
    run = _Run(SCORING, fn, state, global_batch, extra, key)
    placed = run.place(batches)
    first = list(itertools.islice(placed, 2))
    if not first:
        raise ValueError(_EMPTY)
    report, is_single = run.report(first[0]), len(first) == 1
    summary, placed = report.summary, itertools.chain(first, placed)
    del first
    if not (name := summary.needs_one_batch):
        means, finished, listed = _added_up(run, placed, summary.spans_batches and not is_single)
    elif summary.has_collectives or report.carried:  # These tie a function to its whole batch.
        means, finished, listed = _added_up(
            run, placed if is_single else [run.joined(placed, name)]
        )
    else:
        means, finished, listed = _in_two_stages(run, placed, name)
    results = either(jax.tree.map(_divided, means, is_leaf=is_mean), finished, np.nan)
    results = put_back(without_rows(results), listed, bare=True)
    return jax.tree.map(lambda x: np.asarray(x) if np.ndim(x) else np.asarray(x).item(), results)


def predict(
    fn: Callable[..., Any],
    state: PyTree,
    batches: Iterable[PyTree],
    *,
    global_batch: bool = True,
    extra: PyTree = None,
    key: jax.Array | None = None,
    local: bool = False,
) -> PyTree:
    """`fn`'s per-row outputs as NumPy arrays, in data order, each row once, on every process.

    The arguments are those of `evaluate`, but `fn` returns any pytree of per-row arrays. The order
    from `shard_batches` is batch by batch, and by rank within a batch. Further axes that differ
    between batches are padded to the longest, with the batches' `pad` and `pad_side`, or zeros.

    With `local=True`, each process gets only its own rows, as a step takes them. Those are the rows
    that it passed, or for `batches` its share of the whole result.

    Example:
        >>> dpjax.predict(lambda w, x: w * x, 2.0, dpjax.batches(np.arange(5), 4))
        array([0., 2., 4., 6., 8.], dtype=float32)
    """
    results = RowResults(check_flag("local", local))
    run = _Run(PREDICTING, fn, state, global_batch, extra, key)
    padders: list[Any] = []

    def placed() -> Iterator[Batch]:
        for batch in run.place(batches):
            padders[:] = [batch._padder]
            yield batch

    for order, (_, outputs), _ in run.over(placed()):
        results.add(outputs, order)
    return results.joined(RESULT, *padders)


_ONE_SHAPE = "Pad the rows of all batches to one shape, or return per-row values."
_KEEP_LESS = (
    "Reduce each row to a few numbers before anything mixes rows, counts them or draws from "
    "ctx.key. Or use predict, and compute the statistic from its results."
)
_WIDE_INTEGERS = {"b": np.int64, "i": np.int64, "u": np.uint64}
_UFUNCS = {"sum": np.add, "max": np.maximum, "min": np.minimum}


def _added_up(
    run: "_Run", batches: Iterable[Batch], spans: bool = False
) -> tuple[PyTree, PyTree, Rows]:
    """Runs the batches, and returns the `Mean`s, the other results and the `PerRow` values.

    `spans` is `Summary.spans_batches`.
    """
    totals, reports, listed = None, dict[Report, None](), RowResults()
    for order, (sums, per_row), report in run.over(batches, any_count=spans):
        ops = report.summary.ops
        reports[report] = None
        if totals is not None:
            _refuse_if_not_additive(reports)
        if per_row:
            listed.add(per_row, order)
        totals = _with_batch(ops, totals, sums)
    means, terms, rows = _over_processes(ops, totals)
    if spans and rows and not all(run.function.holds_for(x, int(rows)) for x in reports):
        raise _depends_on_count(rows)
    finished, *others = (x.summary.finish(run.given, run.extra, terms, rows) for x in reports)
    for other in others:
        pairs = zip(named_leaves(finished, RESULT).items(), jax.tree.leaves(other), strict=True)
        for (name, a), b in pairs:
            if not np.allclose(a, b, rtol=1e-5, atol=0, equal_nan=True):
                raise _depends_on_shape(name)
    return means, finished, listed.joined("") if per_row else {}


def _in_two_stages(run: "_Run", batches: Iterator[Batch], name: str) -> tuple[PyTree, PyTree, Rows]:
    """Returns what `_added_up` does, for a function whose result `name` needs all rows at once.

    It runs a head on each batch, and then a tail once.
    """
    first, are_all = _read_first(batches)
    expected, rows = sum(int(_real_rows(x)) for x in first), 0
    if not expected and are_all:  # There is nothing to keep, and every batch has the same results.
        return _added_up(run, [first[0]])
    expected = max(expected, 1)
    used: dict[Any, tuple[Batch, HeadAndTail]] = {}

    def head(given: PyTree, batch: Batch, extra: PyTree, _: None) -> tuple[PyTree, Report]:
        nonlocal rows
        if (shapes := signature(batch)) not in used:
            used[shapes] = batch, run.programs(batch, expected)
            _refuse_unless_alike([own for _, own in used.values()], name)
        programs, rows = used[shapes][1], rows + int(_real_rows(batch))
        if programs.bytes_per_row * max(rows, expected) > _MOST_BYTES_KEPT:
            raise ValueError(
                f"{name} needs all rows at once, and fn leaves {programs.bytes_per_row:,} bytes of "
                f"each to keep for that. evaluate keeps at most {_MOST_BYTES_KEPT >> 30} GiB. "
                f"{_KEEP_LESS}"
            )
        return programs.head(given, batch, extra)

    ops, totals, kept = run.programs(first[0], expected).ops, None, RowResults()
    placed = itertools.chain((first.popleft() for _ in range(len(first))), batches)
    for order, (terms, values), _ in run.over(placed, head):
        kept.add(values, order)
        totals = _with_batch(ops, totals, terms)
    final = [run.programs(batch, max(rows, 1)) for batch, _ in used.values()]
    if not all(new.has_head_of(old) for new, (_, old) in zip(final, used.values(), strict=True)):
        raise _depends_on_count(rows)
    _refuse_unless_alike(final, name)
    if rows > _ROWS_READ_FIRST and final[0].largest > _MOST_BYTES_KEPT:
        raise ValueError(
            f"{name} needs all {rows:,} rows at once, and fn makes an array of "
            f"{final[0].largest >> 30:,} GiB from them, above the limit of "
            f"{_MOST_BYTES_KEPT >> 30} GiB. Sort the rows in place of comparing all pairs. "
            f"{_KEEP_LESS}"
        )
    return final[0].finish(run.given, run.extra, kept.joined(name), _over_processes(ops, totals))


def _read_first(batches: Iterator[Batch]) -> tuple[deque[Batch], bool]:
    """The first batches, and whether they are all."""
    first, rows, nbytes = deque[Batch](), 0, 0
    for batch in batches:
        first.append(batch)
        rows += batch.mask.shape[0]
        nbytes += sum(x.nbytes for x in jax.tree.leaves(batch.data))
        if rows > _ROWS_READ_FIRST or nbytes > _BYTES_READ_FIRST:
            return first, False
    return first, True


def _real_rows(batch: Batch) -> Any:
    """The batch's number of real rows. The devices count them, unless the host knows the number."""
    real = batch.mask if batch._real is None else np.array(batch._real)
    return real.sum(dtype=np.uint32)


def _depends_on_count(rows: int) -> ValueError:
    return ValueError(
        f"fn does something else on all {rows} rows than on a batch of them, so its batches "
        f"cannot be added up. {_IN_BATCHES}"
    )


def _depends_on_shape(name: str) -> ValueError:
    return ValueError(f"{name} depends on the shape of the rows. {_ONE_SHAPE}")


def _refuse_unless_alike(programs: list[HeadAndTail], name: str) -> None:
    if not all(x.has_tail_of(programs[0]) for x in programs[1:]):
        raise ValueError(
            f"{name} needs all rows at once, and what fn computes from them depends on the shape "
            f"of their batches. {_ONE_SHAPE}"
        )


def _refuse_if_not_additive(reports: Iterable[Report]) -> None:
    """Raises if the results of these programs cannot be added up.

    A later batch may need another program than the first, whose results could be added up.
    """
    divisors: dict[str, tuple[float, ...]] = {}
    for report in reports:
        for name, own in report.summary.divisors.items():
            if divisors.setdefault(name, own) != own:
                raise _depends_on_shape(name)
        if name := report.summary.needs_one_batch:
            raise ValueError(f"{name} needs all rows at once for some batches. {_IN_BATCHES}")


def _with_batch(ops: PyTree, totals: PyTree, sums: PyTree) -> PyTree:
    own = jax.tree.map(_over_devices, jax.tree.broadcast(ops, sums), sums)
    return own if totals is None else _combined(ops, totals, own)


def _over_processes(ops: PyTree, totals: PyTree) -> PyTree:
    return functools.reduce(functools.partial(_combined, ops), host.all_gather_object(totals))


def _over_devices(op: str, x: jax.Array) -> np.ndarray:
    own = np.concatenate(list(local_blocks(x).values()))
    # In 64 bits on the host: float32 stops counting at 2**24.
    wide = _WIDE_INTEGERS.get(own.dtype.kind) or np.result_type(own, np.float64)
    return _UFUNCS[op].reduce(own.astype(wide))


def _combined(ops: PyTree, a: PyTree, b: PyTree) -> PyTree:
    if jax.tree.map(np.shape, a) != jax.tree.map(np.shape, b):
        raise ValueError(f"fn's results or its sums over rows differ in shape. {_ONE_SHAPE}")
    return jax.tree.map(lambda op, a, b: _UFUNCS[op](a, b), jax.tree.broadcast(ops, a), a, b)


def _divided(mean: Mean) -> np.ndarray:
    return mean.total / mean.weight if mean.weight else np.full(np.shape(mean.total), np.nan)


def _typed_key(key: Any) -> jax.Array | None:
    """The user's `key` as one typed key. It may be the raw data of one, as from `PRNGKey`."""
    typed = key
    if getattr(key, "dtype", None) == np.uint32:
        with contextlib.suppress(TypeError):
            typed = jax.random.wrap_key_data(key)
    if key is None or (is_key(typed) and not typed.ndim):
        return typed
    what = f"an array of {key.dtype}{list(key.shape)}" if hasattr(key, "shape") else repr(key)
    raise TypeError(f"key is {what}. Pass one random key, such as jax.random.key(0).")


class _Run:
    def __init__(
        self,
        task: Task,
        fn: Callable[..., Any],
        state: PyTree,
        global_batch: Any,
        extra: PyTree,
        key: Any,
    ) -> None:
        refuse_donated(state)
        if not isinstance(state, TrainState):
            state = TrainState(state, None, None, None, None)  # type: ignore[arg-type]
        mesh = mesh_of(state)
        params, dims, shards = keeping_shards(mesh, state.params)
        self.given = {"params": params} | on_mesh(
            mesh, model_state=state.model_state, key=state.key
        )
        self.given["passed_key"] = on_mesh(mesh, key=_typed_key(key))["key"]
        self.given["step"] = np.int32(0) if state.step is None else state.step
        self.extra = placed_extra(mesh, extra)
        fn = fn if isinstance(fn, Hashable) else functools.partial(fn)
        gatherer = gatherer_for(mesh, dims, shards)
        self._fn, self._devices = fn, Devices(mesh, gatherer)
        self.function = compiled(task, fn, mesh, gatherer, check_global_batch(global_batch))

    def place(self, batches: Iterable[PyTree]) -> Iterator[Batch]:
        if isinstance(batches, Mapping | Batch) or hasattr(batches, "shape"):
            raise TypeError(
                f"batches is a {type(batches).__name__}. Pass dpjax.batches(data, batch_size), "
                "dpjax.shard_batches(loader), or a list of batches."
            )
        if is_data_loader(batches):  # So that its sampler is checked.
            batches = shard_batches(batches, mesh=self.function.mesh)
        batches = batches._for_evaluation() if isinstance(batches, Stream) else batches
        return map(self.function.place, batches)

    def report(self, batch: Batch) -> Report:
        return self.function.report((self.given, np.uint32(0), np.uint32(0)), batch, self.extra)

    def programs(self, batch: Batch, count: int) -> HeadAndTail:
        return head_and_tail_for(self._fn, self._devices, self.given, batch, self.extra, count)

    def joined(self, batches: Iterator[Batch], name: str) -> Batch:
        """All `batches` as one, for the result `name`."""
        kept, are_all = _read_first(batches)
        if not are_all:
            raise ValueError(
                f"{name} needs the whole dataset as one batch. With collectives of its own or a "
                f"PerRow model state, fn may have at most {_ROWS_READ_FIRST:,} rows and "
                f"{_BYTES_READ_FIRST >> 30} GiB of them. Write fn for one device. {_IN_BATCHES}"
            )
        if any(row_types(batch.data) != row_types(kept[0].data) for batch in kept):
            raise ValueError(f"{name} needs the whole dataset as one batch. {_ONE_SHAPE}")
        mesh = self.function.mesh
        with using(mesh):
            join = jax.jit(_concatenated, out_shardings=by_rows(mesh))
            return Batch(*join([(batch.data, batch.mask) for batch in kept]))

    def over(
        self,
        batches: Iterable[Batch],
        function: Callable[..., Any] | None = None,
        any_count: bool = False,
    ) -> Iterator[tuple[Any, PyTree, Report]]:
        """Each batch's order of rows, results and report, once some later ones have been started.

        `function` takes the place of the task's. With `any_count`, the caller checks the programs
        against the whole dataset's number of rows.
        """
        started: deque[tuple[Any, PyTree, Report]] = deque()
        start: Any = np.uint32(0)
        for number, batch in enumerate(batches):
            given = self.given, np.uint32(number), start
            count = batch.mask.shape[0] if any_count else None
            results, report = (function or self.function)(given, batch, self.extra, count)
            started.append((RowOrder(batch.mask, batch._by_rank), results, report))
            start = start + _real_rows(batch)
            _, per_row = results
            if len(started) > (_ROWS_AHEAD if jax.tree.leaves(per_row) else _SUMS_AHEAD):
                yield started.popleft()
        if not started:
            raise ValueError(_EMPTY)
        yield from started


def _concatenated(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *trees)
