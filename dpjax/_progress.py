"""A progress bar that follows the devices, and never holds them up."""

import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from tqdm import tqdm

from dpjax._data.batch import Batch
from dpjax._launch.job import COLUMNS
from dpjax._world.join import init

_T = TypeVar("_T")
_DRAW_SECONDS = 0.2
_RATE_DRAWS = 100  # The rate is the mean over this many of the draws that found new steps.
_FORMAT = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}"


def progress(batches: Iterable[_T]) -> "Progress[_T]":
    """Wraps `batches` in one bar, with the loss, examples per second and the time left.

    The main process draws it, on a terminal or in a notebook. It counts the steps that the devices
    have finished, and waits for them only after the last batch.

    Args:
        batches: What `batches` or `shard_batches` returns, or any other iterable. The time left
            needs its `len`.

    Example:
        >>> init, step = dpjax.make_train_step(lambda w, x: (w - x) ** 2, optax.sgd(0.5))
        >>> state = init(0.0)
        >>> bar = dpjax.progress(dpjax.batches(np.ones(32), 8))
        >>> for batch in bar:
        ...     state, metrics = step(state, batch)
        ...     bar.show(metrics)
        >>> bar.write(f"w = {state.params}")
        w = 1.0
    """
    return Progress(batches)


class Progress(Generic[_T]):
    """What `progress` returns. Each loop over it draws a new bar."""

    def __init__(self, batches: Iterable[_T]) -> None:
        self._batches, self._is_main = batches, init().is_main
        self._metrics: Mapping[str, Any] = {}

    def __iter__(self) -> Iterator[_T]:
        if not (self._is_main and _columns()):
            yield from self._batches
            return
        total = None
        if isinstance(self._batches, Sized):
            with contextlib.suppress(TypeError):  # As from a DataLoader over a stream.
                total = len(self._batches)
        with contextlib.closing(_Display(total)) as display:
            for batch in self._batches:
                self._metrics = {}
                try:
                    yield batch
                finally:  # The step before a `break` counts too.
                    display.started.append((_real_rows(batch), self._metrics))
            display.catch_up()

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def show(self, metrics: Mapping[str, Any]) -> None:
        """Hands over this step's metrics and returns at once. Their scalars appear when ready."""
        if not isinstance(metrics, Mapping):
            raise TypeError(
                f"metrics is a {type(metrics).__name__}. Pass a dict, such as {{'loss': loss}}."
            )
        self._metrics = dict(metrics)

    def write(self, text: object) -> None:
        """Prints a line above the bar, from the main process only, with or without a terminal."""
        if self._is_main:
            tqdm.write(str(text))
            sys.stdout.flush()


class _Display:
    """Draws from a thread, since the loop runs many steps ahead and then blocks for long."""

    def __init__(self, total: int | None) -> None:
        self.started: deque[tuple[int | None, Mapping[str, Any]]] = deque()
        self._rows: int | None = 0
        self._scalars = ""
        # Time, steps and rows. They begin after the first step, which leaves out compilation.
        self._marks: deque[tuple[float, float, int | None]] = deque(maxlen=_RATE_DRAWS)
        layout = _FORMAT if total else "step {n_fmt}{postfix}"
        self._bar = tqdm(total=total, bar_format=layout, ncols=_columns(), nrows=24)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="dpjax-progress", daemon=True)
        self._thread.start()

    def catch_up(self) -> None:
        while self._thread.is_alive() and not all(_ready(m) for _, m in self.started.copy()):
            time.sleep(0.005)

    def close(self) -> None:
        if sys.is_finalizing():  # An unfinished loop is being collected, and threads are frozen.
            return
        self._closing.set()
        self._thread.join()
        self._bar.close()

    def _run(self) -> None:
        # A failed step raises in the user's own code, when that reads a result.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            while not self._closing.wait(_DRAW_SECONDS):
                self._draw()
            self._draw()

    def _draw(self) -> None:
        bar, before, latest = self._bar, self._bar.n, None
        while self.started and _ready(self.started[0][1]):
            rows, metrics = self.started.popleft()
            self._rows = None if rows is None or self._rows is None else self._rows + rows
            bar.n, latest = bar.n + 1, metrics or latest
        if bar.n > before:
            self._marks.append((time.monotonic(), bar.n, self._rows))
        if latest:
            self._scalars = _scalars(latest)
        bar.ncols = _columns()
        bar.set_postfix_str(", ".join(filter(None, [self._pace(), self._scalars])))
        if not sys.stderr.isatty():
            # The launcher passes on only lines that have ended, and tqdm ends one with the next.
            print(end="\r", file=sys.stderr)

    def _pace(self) -> str:
        if len(self._marks) < 2:
            return ""
        (start, first, first_rows), (end, last, last_rows) = self._marks[0], self._marks[-1]
        steps_per_second = (last - first) / (end - start)
        if first_rows is None or last_rows is None:
            rate = f"{tqdm.format_sizeof(steps_per_second)} steps/s"
        else:
            rate = f"{tqdm.format_sizeof((last_rows - first_rows) / (end - start))} examples/s"
        if not self._bar.total:
            return rate
        left = max(0, self._bar.total - last) / steps_per_second
        return f"{tqdm.format_interval(left)} left, {rate}"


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
    """Over all processes, if the host knows. Counting a mask would take a collective."""
    return sum(batch._real) if isinstance(batch, Batch) and batch._real else None


def _ready(metrics: Mapping[str, Any]) -> bool:
    return all(x.is_ready() for x in jax.tree.leaves(metrics) if _on_device(x))


def _on_device(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.is_deleted()


def _scalars(metrics: Mapping[str, Any]) -> str:
    """The loss comes first, since a narrow terminal cuts off the end."""
    return ", ".join(
        f"{name} {np.asarray(x).item():.4g}"
        for name, x in sorted(metrics.items(), key=lambda item: item[0] != "loss")
        if (_on_device(x) or isinstance(x, int | float | np.number)) and np.ndim(x) == 0
    )
