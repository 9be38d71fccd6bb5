"""Padding the further axes of a batch, such as its sequences, to lengths that all processes share.

Every new shape compiles, so lengths are rounded up. That must spare an axis such as the number of
features, so an axis is rounded only once it has *varied*: between processes, or between batches.
"""

import numbers
import warnings
from typing import Any

import jax
import numpy as np

from dpjax._core.dtypes import is_inexact
from dpjax._core.trees import PyTree, listing, map_named, named_leaves

Shapes = dict[str, tuple[int, ...]]
"""The shape of one row, for each leaf that is padded."""


def rounded_up(length: int) -> int:
    """Rounds a length up to 8, 16, 32, 64 or 128.

    Beyond that, it rounds up to a power of two or one and a half times one.
    """
    power = max(8, 1 << (length - 1).bit_length())
    return 3 * power // 4 if 128 < length <= 3 * power // 4 else power


def flat_lengths(shapes: Shapes) -> list[int]:
    """The length of every padded axis, in an order that does not depend on the process."""
    return [length for name in sorted(shapes) for length in shapes[name]]


class Padder:
    """Pads the further axes of one stream's batches.

    All processes see the same shapes, and so decide alike.
    """

    def __init__(self, pad: PyTree, side: str, single_batch: bool) -> None:
        """Checks the fill values.

        A `single_batch` shows no variation, so `_sequences` says which of its axes to round.
        """
        found = jax.tree.leaves_with_path(pad)
        self._fills = {"batch" + jax.tree_util.keystr(keys): fill for keys, fill in found}
        for name, fill in self._fills.items():
            if not isinstance(fill, numbers.Number | np.generic) or isinstance(fill, str):
                raise TypeError(
                    f"pad has {fill!r} for {name}. Pass a number, or one for each key, as in "
                    "{'tokens': 0, 'labels': -100}."
                )
        self.side, self._single_batch = side, single_batch
        self.seen: dict[tuple[str, int], set[int]] = {}

    def __repr__(self) -> str:
        fills = {name: np.asarray(fill).item() for name, fill in self._fills.items()}
        return f"{fills} on the {self.side}"

    def fill_of_result(self, path: str, dtype: Any) -> Any:
        """The fill for a result at `path`: that of the batch's leaf there, or else the only one."""
        fills = set(self._fills.values())
        fill = self._fill("batch" + path)
        if fill is None and len(fills) == 1 and dtype != np.bool_:  # A mask is false on padding.
            fill = fills.pop()
        return fill if fill is not None and _fits(fill, dtype) else 0

    def _fill(self, name: str) -> Any:
        return next((x for prefix, x in self._fills.items() if _is_under(name, prefix)), None)

    def shapes(self, rows: PyTree) -> Shapes:
        """The shape of one row of each leaf to pad.

        It checks the fill values against this process's rows.
        """
        found = jax.tree.leaves_with_path(rows, lambda x: x is None)
        named = {"batch" + jax.tree_util.keystr(keys): x for keys, x in found}
        for prefix in self._fills:
            if not any(_is_under(name, prefix) for name in named):
                raise ValueError(f"pad names {prefix}, and the batch has only:{listing(named)}")
        shapes = {}
        for name, x in named.items():
            if x is not None and x.ndim > 1 and (fill := self._fill(name)) is not None:
                if not _fits(fill, x.dtype):
                    raise ValueError(
                        f"{name} is {x.dtype}, which cannot hold pad={fill}. Give each key its own "
                        "fill, as in {'tokens': 50256, 'mask': 0}."
                    )
                shapes[name] = x.shape[1:]
        return shapes

    def padded(self, rows: PyTree, everyone: np.ndarray) -> PyTree:
        """`rows`, padded to the lengths that all processes share.

        `everyone` has the `flat_lengths` of one process in each row.
        """
        shapes = self.shapes(rows)
        axes = [(name, axis) for name in sorted(shapes) for axis in range(len(shapes[name]))]
        found = dict(zip(axes, everyone.T.tolist(), strict=True))
        longest = {name: max(found[name, 0]) for name in shapes}
        sequences = self._sequences(rows, longest) if self._single_batch else set()

        def width(name: str, axis: int) -> int:
            lengths = found[name, axis]
            (seen := self.seen.setdefault((name, axis), set())).update(lengths)
            varies = len(seen) > 1 or (axis == 0 and name in sequences and max(lengths) > 1)
            return rounded_up(max(lengths)) if varies else max(lengths)

        def one(name: str, x: Any) -> Any:
            if name not in shapes:
                return x
            more = [width(name, axis) - length for axis, length in enumerate(x.shape[1:])]
            return np.pad(np.asarray(x), on_side(self.side, more), constant_values=self._fill(name))

        return map_named(one, rows, "batch")

    def _sequences(self, rows: PyTree, longest: dict[str, int]) -> set[str]:
        """The leaves whose second axis is taken to vary: all that `pad` names.

        One fill for the whole batch names none. Then they are the tokens, which are matrices of
        signed integers, and whatever is as long as those.
        """
        if "batch" not in self._fills:
            return set(longest)
        named = named_leaves(rows, "batch")
        tokens = (name for name in longest if named[name].ndim == 2)
        lengths = {longest[name] for name in tokens if named[name].dtype.kind == "i"}
        if len(lengths - {1}) > 1:
            warnings.warn(
                f"pad rounds up the second axis of each of these:{listing(longest)}Their lengths "
                "differ, so some may not be sequences. Name those that are: pad={'tokens': 0}.",
                stacklevel=6,
            )
        return {name for name, length in longest.items() if length in lengths}


def padder_for(pad: PyTree, side: Any, single_batch: bool) -> Padder | None:
    if not (isinstance(side, str) and side in ("left", "right")):
        raise ValueError(f"pad_side={side!r} is not valid. Pass 'left' or 'right'.")
    if pad is None and side == "left":
        raise ValueError("pad_side='left' needs a value to fill with. Pass pad= too.")
    return None if pad is None else Padder(pad, side, single_batch)


def on_side(side: str, more: list[int]) -> list[tuple[int, int]]:
    """The widths for `np.pad` that add `more` to each axis but the first."""
    return [(0, 0), *((n, 0) if side == "left" else (0, n) for n in more)]


def _fits(fill: Any, dtype: Any) -> bool:
    with np.errstate(invalid="ignore", over="ignore"):
        cast = np.asarray(fill).astype(dtype)
    return bool(np.isfinite(cast) == np.isfinite(fill) if is_inexact(cast) else cast == fill)


def _is_under(name: str, prefix: str) -> bool:
    return name == prefix or name.startswith((prefix + "[", prefix + "."))
