"""A progress bar that follows the devices, and never holds them up."""

import contextlib
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from tqdm import tqdm

from dpjax._data.batch import Batch
from dpjax._launch.job import COLUMNS
from dpjax._runtime.world import init

_T = TypeVar("_T")
_DRAW_SECONDS = 0.1
_FORMAT = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"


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
        layout = _FORMAT if total else "step {n_fmt}{postfix}"
        options: Any = dict(ncols=_columns(), nrows=24, mininterval=_DRAW_SECONDS, miniters=1)
        # JAX runs steps asynchronously, so the loop is ahead of the devices by these.
        started: deque[tuple[int | None, Mapping[str, Any]]] = deque()
        with tqdm(total=total, bar_format=layout, **options) as bar:
            counter = _Counter(bar)
            for batch in self._batches:
                self._metrics = {}
                try:
                    yield batch
                finally:  # The step before a `break` counts too.
                    started.append((_real_rows(batch), self._metrics))
                    while started and all(x.is_ready() for x in _on_devices(started[0][1])):
                        counter.add(*started.popleft())
            while started:
                counter.add(*started.popleft())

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


class _Counter:
    """Puts finished steps on a bar."""

    def __init__(self, bar: tqdm) -> None:
        self.bar, self.rows, self.scalars = bar, 0, list[str]()

    def add(self, rows: int | None, metrics: Mapping[str, Any]) -> None:
        """Counts a step on the bar, and waits for it if it has not finished."""
        bar, texts = self.bar, []
        self.rows += rows or 0
        if bar.n and (rate := bar.format_dict["rate"]):
            per_step, unit = (self.rows / (bar.n + 1), "examples") if self.rows else (1, "steps")
            texts.append(f"{tqdm.format_sizeof(rate * per_step)} {unit}/s")
        # A failed step raises in the user's own code, when that reads a result.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self.scalars = _scalars(metrics) or self.scalars
        bar.set_postfix_str(", ".join(texts + self.scalars), refresh=False)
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


def _on_devices(tree: Any) -> list[Any]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and not x.is_deleted()]


def _scalars(metrics: Mapping[str, Any]) -> list[str]:
    """The scalar metrics as text.

    The loss comes first, since a narrow terminal cuts off the end.
    """
    return [
        f"{name} {np.asarray(x).item():.4g}"
        for name, x in sorted(metrics.items(), key=lambda item: item[0] != "loss")
        if isinstance(x, int | float | np.number) or (getattr(x, "ndim", 1) == 0 and _on_devices(x))
    ]
