"""A progress bar and a log that follow the devices, and never hold them up."""

import contextlib
import dataclasses
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from tqdm import tqdm

from dpjax._core.cards import CARDS
from dpjax._core.dtypes import is_key
from dpjax._core.state import TrainState
from dpjax._data.batch import Batch
from dpjax._execute.started import Started, listening
from dpjax._launch.job import COLUMNS
from dpjax._runtime.world import init

_T = TypeVar("_T")
_Log = Callable[[int, dict[str, Any]], object]
_DRAW_SECONDS = 0.1
_FORMAT = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"
_ARRAYS = jax.Array, np.ndarray, np.number, np.bool_
_PEAK_FLOPS = {card.device_kind: card.flops for card in CARDS.values()}


def progress(
    batches: Iterable[_T], *, count: str | None = None, log: _Log | None = None
) -> "Progress[_T]":
    """Wraps `batches` in one bar, with the loss, the rate and the time left.

    The main process draws it, on a terminal or in a notebook. It counts the steps that the devices
    have finished, and waits for them only when the loop ends. On a GPU that dpjax knows, it also
    shows the utilisation: the share of the GPU's peak rate that the steps' products reach.

    Args:
        batches: What `batches` or `shard_batches` returns, or any other iterable. The time left
            needs its `len`.
        count: The name of a metric to show as a rate in place of examples, such as "tokens".
        log: A function that gets `(step, metrics)` for each call of `show`, once the metrics are
            ready. It runs on the main process, with or without a terminal. `step` is the state's
            after the latest step, and `metrics` holds the scalars as Python numbers.

    Example:
        >>> init, step = dpjax.make_train_step(lambda w, x: (w - x) ** 2, optax.sgd(0.5))
        >>> state = init(0.0)
        >>> bar = dpjax.progress(dpjax.batches(np.ones(16), 8), log=print)
        >>> for batch in bar:
        ...     state, metrics = step(state, batch)
        ...     bar.show(metrics)
        1 {'loss': 1.0}
        2 {'loss': 0.0}
        >>> bar.write(f"w = {state.params}")
        w = 1.0
    """
    if not isinstance(count, str | None):
        raise TypeError(f'count is {count!r}. Pass the name of a metric, such as "tokens".')
    if not (log is None or callable(log)):
        raise TypeError(f"log is {log!r}. Pass a function of a step's number and its metrics.")
    return Progress(batches, count, log)


@dataclasses.dataclass
class _Turn:
    """What one turn of the loop has started and shown."""

    rows: int | None = None
    shown: list[tuple[Any, dict[str, Any]]] = dataclasses.field(default_factory=list)
    """The step's number and the scalars of each call of `show`."""
    steps: int = 0
    """How many steps it has started, outside the user's own `jit`."""
    counts: dict[int, Any] = dataclasses.field(default_factory=dict)
    """The counted metric, as it was first shown after each number of `steps`."""
    seconds_at_peak: float = 0.0
    """How long its steps would take at the GPU's peak rate. It is 0 on other devices."""

    def is_ready(self) -> bool:
        arrays: Any = (x for x in jax.tree.leaves(self.shown) if isinstance(x, jax.Array))
        return all(x.is_deleted() or x.is_ready() for x in arrays)


class Progress(Generic[_T]):
    """What `progress` returns. Each loop over it draws a new bar."""

    def __init__(self, batches: Iterable[_T], count: str | None, log: _Log | None) -> None:
        self._batches, self._count, self._is_main = batches, count, init().is_main
        self._log = log if self._is_main else None
        self._turn: _Turn | None = None
        self._turns, self._names = 0, set[str]()
        self._step: Any = None
        """The number of the latest step that a loop has started, if it has seen one."""

    def __iter__(self) -> Iterator[_T]:
        # JAX runs steps asynchronously, so the loop is ahead of the devices by these.
        pending = deque[_Turn]()
        with self._drawing() as bar, listening(self._note):
            try:
                for batch in self._batches:
                    self._turn, self._turns = _Turn(_real_rows(batch)), self._turns + 1
                    pending.append(self._turn)
                    yield batch
                    self._check_count()
                    while pending and pending[0].is_ready():
                        self._finish(pending.popleft(), bar)
            except BaseException:
                # The loop was left early. Only a log is worth waiting for the devices then.
                if not self._log:
                    pending = deque(filter(_Turn.is_ready, pending))
                raise
            finally:
                self._turn = None
                while pending:
                    self._finish(pending.popleft(), bar)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def show(self, metrics: Mapping[str, Any]) -> None:
        """Hands over this step's metrics and returns at once. Their scalars appear when ready.

        Outside a loop there is no bar, and `log` gets them before this returns.
        """
        if not isinstance(metrics, Mapping):
            raise TypeError(
                f"metrics is a {type(metrics).__name__}. Pass a dict, such as {{'loss': loss}}."
            )
        scalars, turn = dict(_scalars(metrics)), self._turn or _Turn()
        self._names.update(scalars)
        if self._is_main:
            step = self._turns if self._step is None else self._step
            scalars = _own_copies(scalars) if self._log else scalars
            turn.shown.append((step, scalars))
            # A later value is the same one again, or is an evaluation's.
            if self._count in scalars:
                turn.counts.setdefault(turn.steps, scalars[self._count])
        if turn is not self._turn:
            self._finish(turn, None)

    def write(self, text: object) -> None:
        """Prints a line above the bar, from the main process only, with or without a terminal."""
        if self._is_main:
            tqdm.write(str(text))
            sys.stdout.flush()

    def _note(self, call: Started) -> None:
        if self._turn:
            self._turn.steps += 1
            if peak := _PEAK_FLOPS.get(call.mesh.devices.flat[0].device_kind):
                self._turn.seconds_at_peak += call.flops() / peak
        if self._log and isinstance(state := call.results[0], TrainState):
            self._step = _own_copies({"step": state.step})["step"]

    def _check_count(self) -> None:
        if self._count and self._names and self._count not in self._names:
            raise ValueError(
                f"count={self._count!r} is not among the scalars that show was given: "
                f"{', '.join(sorted(self._names))}. Return it from the loss as a metric, such as "
                f"{{{self._count!r}: mask.sum()}}."
            )

    def _finish(self, turn: _Turn, bar: "_Bar | None") -> None:
        """Logs and counts a turn, and waits for it if it has not finished."""
        if not (bar or self._log):
            return
        numbers: dict[str, Any] = {}
        for step, scalars in turn.shown:
            try:
                step, own = _number(step), {k: _number(x) for k, x in _alive(scalars).items()}
            except jax.errors.JaxRuntimeError:
                continue  # A failed step raises in the user's own code, when that reads a result.
            numbers |= own
            if self._log:
                self._log(step, own)
        if bar:
            bar.add(turn, numbers)

    @contextlib.contextmanager
    def _drawing(self) -> Iterator["_Bar | None"]:
        if not (self._is_main and _columns()):
            yield None
            return
        total = None
        if isinstance(self._batches, Sized):
            with contextlib.suppress(TypeError):  # As from a DataLoader over a stream.
                total = len(self._batches)
        layout = _FORMAT if total else "step {n_fmt}{postfix}"
        options: Any = dict(ncols=_columns(), nrows=24, mininterval=_DRAW_SECONDS, miniters=1)
        with tqdm(total=total, bar_format=layout, **options) as bar:
            yield _Bar(bar, self._count)


class _Bar:
    """Puts finished steps on a tqdm bar."""

    def __init__(self, bar: tqdm, count: str | None) -> None:
        self.bar, self.count, self.scalars = bar, count, list[str]()
        self.rows, self.seconds_at_peak = 0, 0.0
        self.counted, self.turns_with_count = 0, 0

    def add(self, turn: _Turn, numbers: dict[str, Any]) -> None:
        bar = self.bar
        self.rows += turn.rows or 0
        self.seconds_at_peak += turn.seconds_at_peak
        if self.count in numbers:
            del numbers[self.count]
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                self.counted += sum(map(_number, _alive(turn.counts).values()))
            self.turns_with_count += 1
        # The loss comes first, since a narrow terminal cuts off the end.
        in_order = sorted(numbers.items(), key=lambda item: item[0] != "loss")
        self.scalars = [f"{name} {x:.4g}" for name, x in in_order] or self.scalars
        bar.set_postfix_str(", ".join(self.rates() + self.scalars), refresh=False)
        if bar.n:
            is_drawn = bar.update()
        else:  # The first step compiles, so neither it nor its time counts towards the rate.
            bar.n = bar.last_print_n = 1
            bar.unpause()
            bar.refresh()
            is_drawn = True
        if is_drawn and not sys.stderr.isatty():
            # The launcher passes on only lines that have ended, and tqdm ends one with the next.
            print(end="\r", file=sys.stderr)

    def rates(self) -> list[str]:
        turns, turns_a_second = self.bar.n + 1, self.bar.format_dict["rate"]
        if not (self.bar.n and turns_a_second):
            return []
        if self.turns_with_count:  # A loop may show its metrics only now and then.
            each, unit = self.counted / self.turns_with_count, self.count
        else:
            each, unit = (self.rows / turns, "examples") if self.rows else (1, "steps")
        texts = [f"{tqdm.format_sizeof(turns_a_second * each)} {unit}/s"]
        if self.seconds_at_peak:
            texts.append(f"{turns_a_second * self.seconds_at_peak / turns:.0%} utilisation")
        return texts


def _columns() -> int:
    """The width that a bar may take, or 0 where nobody would see it move."""
    if type(sys.stderr).__module__.startswith("ipykernel"):
        return 100
    if sys.stderr.isatty():
        with contextlib.suppress(OSError):
            return (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1
        return 79
    return int(os.environ.get(COLUMNS, 0))


def _real_rows(batch: Any) -> int | None:
    """The batch's number of real rows over all processes, if the host knows it.

    Counting a mask would take a collective.
    """
    return sum(batch._real) if isinstance(batch, Batch) and batch._real else None


def _scalars(metrics: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The metrics that are single numbers. Those of a nested dict are named as "outer/inner"."""
    for name, x in metrics.items():
        if isinstance(x, Mapping):
            yield from _scalars(x, f"{prefix}{name}/")
        elif isinstance(x, int | float) or (isinstance(x, _ARRAYS) and not (x.ndim or is_key(x))):
            yield f"{prefix}{name}", x


def _alive(scalars: dict[_T, Any]) -> dict[_T, Any]:
    return {k: x for k, x in scalars.items() if not (isinstance(x, jax.Array) and x.is_deleted())}


def _own_copies(scalars: dict[str, Any]) -> dict[str, Any]:
    """`scalars` with copies of its arrays, since the next step is donated those of the state.

    The copies are made on one device of this process, and nothing waits for them.
    """
    arrays = {
        name: x.addressable_data(0)
        for name, x in _alive(scalars).items()
        if hasattr(x, "addressable_data")
    }
    return scalars | jax.device_put(arrays, may_alias=False)


def _number(x: Any) -> Any:
    return np.asarray(x).item()
