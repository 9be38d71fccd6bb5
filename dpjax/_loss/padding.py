"""Refusing padded batches for results that dpjax cannot keep the padding out of.

Those are what goes into the user's own collectives, and scalars that keep their per-device meaning.
"""

import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax._collectives.guard import raise_if
from dpjax._core.topology import AXIS
from dpjax._data.batch import Batch, prefix_mask
from dpjax._jaxpr.taint import Taint
from dpjax._runtime.compat import is_tracing
from dpjax._runtime.mesh import replicated

_EVEN = "Or pass only batches of one size that divides evenly over devices and micro-batches."


class PaddingHazard(NamedTuple):
    """A result that padding would make wrong.

    Unless `strict`, a device or micro-batch that holds nothing but padding does it no harm.
    """

    message: str
    strict: bool
    fatal: bool = True


SCALAR_LOSS = PaddingHazard(
    "the loss is a scalar that counts as the mean over a device's rows, because of "
    "global_batch=False or a collective in it. This batch is padded, so that mean would count rows "
    "twice. Return one loss per row: leave out the .mean(), and dpjax averages over the real rows. "
    f"{_EVEN}",
    strict=True,
)
UNMASKED_COLLECTIVE = PaddingHazard(
    "the function sums or gathers over devices without ctx.mask, and this batch is padded, so it "
    "would count rows twice. Leave BatchNorm's axis_name unset, and apply the mask before "
    f"collectives of your own. {_EVEN}",
    strict=True,
)
UNKNOWN_COUNT = PaddingHazard(
    "this function is compiled for the batch's number of real rows, or returns a PerRow metric "
    "for each of them. That number is not known inside your jit, and this batch is padded. Call "
    "the step outside the jit, or pass only full batches.",
    strict=True,
)


class PaddingError(ValueError):
    pass


def counts_padding(taint: Taint) -> bool:
    """Whether a value without rows comes from this device's rows, real or not."""
    return Taint.DATA | Taint.DEVICE in taint and Taint.MASK not in taint


def find_hazards(scalars: Mapping[str, Taint], results: Sequence[Taint]) -> list[PaddingHazard]:
    """The results that read the data and never the mask, where that matters."""
    hazards = [
        PaddingHazard(
            f"{name} is a scalar computed without ctx.mask, and this batch is padded, so it would "
            f"count rows twice. Return one value per row, apply ctx.mask, or write it for one "
            f"device and leave out global_batch=False. {_EVEN}",
            strict=False,
        )
        for name, taint in scalars.items()
        if counts_padding(taint)
    ]
    unmasked = any(
        Taint.SUMMED_PADDING in taint or (Taint.GATHERED in taint and Taint.MASK not in taint)
        for taint in results
    )
    return [*hazards, UNMASKED_COLLECTIVE] if unmasked else hazards


def state_hazards(taints: Mapping[str, Taint]) -> list[PaddingHazard]:
    message = (
        "{} is computed from a device's rows without ctx.mask, and this batch is padded, so it "
        "counts rows twice. Leave out global_batch=False, or apply ctx.mask."
    )
    names = [name for name, taint in taints.items() if counts_padding(taint)]
    return [PaddingHazard(message.format(name), strict=False, fatal=False) for name in names[:1]]


def refuse_padding(
    hazards: Sequence[PaddingHazard], batch: Batch, mesh: Mesh, accumulate: int
) -> None:
    """Raises on every process if `batch` is padded in a way that harms a result."""
    if batch._real is None and is_tracing():

        def check(mask: jax.Array) -> None:
            for message, strict, _ in (hazard for hazard in hazards if hazard.fatal):
                harmed = _harmed(mask[None], accumulate, strict).astype(int)
                raise_if(lax.pmax(harmed, AXIS) > 0, message)

        mapped = jax.shard_map(check, mesh=mesh, in_specs=P(AXIS), out_specs=None, check_vma=False)
        mapped(batch.mask)
        return
    mask = mask_on_host(batch, mesh).reshape(mesh.size, -1)
    for message, strict, fatal in hazards:
        if _harmed(mask, accumulate, strict):
            if fatal:
                raise PaddingError(message)
            warnings.warn(message, stacklevel=2)


def check_count_when_run(holds_for: Callable[[int], bool], count: jax.Array, full: int) -> None:
    """Makes the running program fail if it is not right for the batch's `count` of real rows.

    This is for a step inside the user's `jit`, where only the running program knows that count.
    """

    lock = threading.Lock()  # Each device calls back in a thread of its own.

    def check(count: jax.Array) -> None:
        with lock:
            is_right = not 0 < int(count) < full or holds_for(int(count))
        if not is_right:
            raise ValueError(
                f"the function does something else on this batch's {int(count)} real rows than on "
                "a full batch, and that number is not known inside your jit. Call the step outside "
                "the jit, or pass only full batches."
            )

    lax.cond(count < full, lambda: jax.debug.callback(check, count), lambda: None)


def mask_on_host(batch: Batch, mesh: Mesh) -> np.ndarray:
    """The global mask as a NumPy array.

    Unless the host knows every device's count, this waits for the devices.
    """
    if batch._real is not None:
        return prefix_mask(batch._real, batch.mask.shape[0] // mesh.size)
    return np.asarray(jax.device_put(batch.mask, replicated(mesh)))


def _harmed(mask: Any, accumulate: int, strict: bool) -> Any:
    xp = mask.__array_namespace__()
    mask = xp.pad(mask, ((0, 0), (0, -mask.shape[1] % accumulate)))
    micro = mask.reshape(len(mask) * accumulate, -1)
    return (~micro.all(1) & (micro.any(1) | strict)).any()
