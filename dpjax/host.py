"""Collectives between processes, on host values.

They use no accelerator memory and work unchanged in one process. Every process must make the same
calls in the same order, from one thread. When they disagree, all raise the same error and the next
call works. Objects are pickled, and unpickled only if they are signed with the job's secret.
"""

from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import numpy as np

from dpjax._core.agreement import require_same
from dpjax._core.checks import check_count
from dpjax._core.dtypes import is_inexact, is_numeric
from dpjax._host.exchange import exchange
from dpjax._host.objects import Segments, decode, encode, to_host
from dpjax._runtime.world import init

__all__ = [
    "all_gather",
    "all_gather_object",
    "barrier",
    "broadcast_object",
    "gather_object",
    "reduce_dict",
]

_T = TypeVar("_T")
_Prepared = tuple[dict[str, str], Segments]
_REDUCTIONS = ("mean", "sum", "min", "max", "prod")


def all_gather(array: Any) -> list[np.ndarray]:
    """One array for each process, in rank order. First axes may differ; nothing is padded.

    Every dtype arrives exactly, 64-bit ones too. `[]` and `np.array([])` take the dtype and the
    trailing shape of the other processes.

    Example:
        >>> dpjax.host.all_gather(np.array([2**40 + 5]))
        [array([1099511627781])]
    """

    def prepare() -> _Prepared:
        x = to_host(array)
        if x.shape == (0,) and x.dtype == float:
            return {"call": "all_gather"}, encode(None)
        if np.ma.is_masked(array):
            raise TypeError("the array has a mask. Send it with all_gather_object.")
        if x.dtype.hasobject:
            raise TypeError("the array holds Python objects. Send it with all_gather_object.")
        # As bytes, since NumPy copies the dtypes it does not know, such as bfloat16, into a pickle.
        raw = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
        return {"call": "all_gather"}, encode((x.dtype, x.shape, raw))

    sent = [decode(payload) for payload in exchange(prepare)]
    arrays = {
        r: np.ndarray(s[1], s[0], np.require(s[2], None, "W")) for r, s in enumerate(sent) if s
    }
    kinds = {
        rank: {"dtype": _kind(x.dtype), "trailing shape": str(x.shape[1:] if x.ndim else None)}
        for rank, x in arrays.items()
    }
    require_same(
        kinds, "Only the first axis may differ. Send anything else with all_gather_object."
    )
    like = np.atleast_1d(next(iter(arrays.values()), np.empty(0)))
    return [arrays.get(rank, like[:0]) for rank in range(len(sent))]


def all_gather_object(obj: _T) -> list[_T]:
    """Every process's value, in rank order. Device arrays inside arrive as NumPy arrays.

    Example:
        >>> dpjax.host.all_gather_object({"boxes": [1, 2]})
        [{'boxes': [1, 2]}]
    """
    return _decode_all(exchange(lambda: ({"call": "all_gather_object"}, encode(obj))))


def gather_object(obj: _T, root: int = 0) -> list[_T] | None:
    """Every process's value on `root`, and None on the others, which keep nothing.

    Example:
        >>> dpjax.host.gather_object("done")
        ['done']
    """
    payloads = exchange(lambda: (_rooted("gather_object", root), encode(obj)), target=root)
    return _decode_all(payloads) or None


def broadcast_object(obj: _T, root: int = 0) -> _T:
    """The value of process `root`, on every process. The others' `obj` is ignored.

    Example:
        >>> dpjax.host.broadcast_object({"run": 7})
        {'run': 7}
    """

    def prepare() -> _Prepared:
        return _rooted("broadcast_object", root), encode(obj) if init().rank == root else []

    return decode(exchange(prepare)[root])


def reduce_dict(
    values: Mapping[Any, Any], op: Literal["mean", "sum", "min", "max", "prod"] = "mean"
) -> dict[Any, Any]:
    """Reduces numbers or arrays over the processes, matched by key, in 64 bits.

    Scalars come back as Python numbers. Integers never wrap: a scalar is exact at any size, and an
    array that does not fit 64 bits is an error. Dicts may be nested. "mean" counts each process
    once: for a mean over examples use `dpjax.evaluate`.

    Example:
        >>> dpjax.host.reduce_dict({"a": 1, "b": 10}, "sum")
        {'a': 1, 'b': 10}
    """

    def prepare() -> _Prepared:
        if op not in _REDUCTIONS:
            raise ValueError(f"op={op!r} is not valid. Pass one of {', '.join(_REDUCTIONS)}.")
        if not isinstance(values, Mapping):
            raise TypeError(f"values is a {type(values).__name__}. Pass a dict of numbers.")
        flat = _flatten(values)
        shapes = {name: f"shape {x.shape}" for name, x in flat.items()}
        return {"call": "reduce_dict", "op": op, **shapes}, encode(flat)

    def rebuild(value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            return {key: rebuild(inner, _key_name(name, key)) for key, inner in value.items()}
        return _reduced(name, [flat[name] for flat in everyone], op)

    advice = "Every process must pass the same keys, shapes and op."
    everyone = _decode_all(exchange(prepare, advice=advice))
    return rebuild(values, "values")


def barrier() -> None:
    """Returns once every process has called it.

    Example:
        >>> dpjax.host.barrier()
    """
    exchange(lambda: ({"call": "barrier"}, []))


def _reduced(name: str, arrays: list[np.ndarray], op: str) -> Any:
    stacked = np.stack(arrays)
    # NumPy wraps 64-bit integers, and rounds signed beside unsigned ones to floats.
    is_integer = all(x.dtype.kind in "biu" for x in arrays)
    if not is_integer or (stacked.dtype.kind != "f" and not _may_wrap(stacked, op)):
        result = getattr(np, op)(stacked, axis=0)
        return result if result.ndim else result.item()
    exact = np.stack([x.astype(object) for x in arrays])
    result = exact.sum(0) / len(arrays) if op == "mean" else getattr(np, op)(exact, axis=0)
    if exact.ndim == 1:
        return result
    if op == "mean":
        return result.astype(float)
    dtypes = (np.uint64, np.int64) if stacked.dtype.kind == "u" else (np.int64, np.uint64)
    for dtype in dtypes:
        if ((np.iinfo(dtype).min <= result) & (result <= np.iinfo(dtype).max)).all():
            return result.astype(dtype)
    raise ValueError(f"the {op} of {name} does not fit 64 bits. Pass it as floats.")


def _may_wrap(stacked: np.ndarray, op: str) -> bool:
    """Whether NumPy's `op` of these integers may wrap or round.

    Python's integers are slow, so they are for large values alone. A mean sums in floats.
    """
    largest = max(int(stacked.max(initial=0)), -int(stacked.min(initial=0)))
    bound = largest ** len(stacked) if op == "prod" else largest * len(stacked)
    return op in ("sum", "prod", "mean") and bound >= 2**53


def _decode_all(payloads: list[np.ndarray]) -> list[Any]:
    # Popping frees each payload as soon as its value exists.
    return [decode(payloads.pop(0)) for _ in range(len(payloads))]


def _rooted(call: str, root: int) -> dict[str, str]:
    if check_count("root", root, least=0) >= init().size:
        raise ValueError(f"root={root} is not a rank. Pass one from 0 to {init().size - 1}.")
    return {"call": call, "root": str(root)}


def _kind(dtype: np.dtype) -> str:
    return {"U": "str", "S": "bytes"}.get(dtype.kind, str(dtype))  # Widths of strings may differ.


def _key_name(name: str, key: Any) -> str:
    return f"{name}[{key.item() if isinstance(key, np.generic) else key!r}]"


def _flatten(value: Any, name: str = "values") -> dict[str, np.ndarray]:
    if isinstance(value, Mapping):
        parts = [_flatten(inner, _key_name(name, key)) for key, inner in value.items()]
        return {name: x for part in parts for name, x in part.items()}
    x = to_host(value)
    if not is_numeric(x.dtype):
        raise TypeError(f"{name} is {value!r}. Pass numbers, or use all_gather_object.")
    return {name: x.astype(np.result_type(x.dtype, np.float64)) if is_inexact(x) else x}
