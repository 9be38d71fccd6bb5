"""Refusing padded batches for results that cannot tell padding from real rows."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from dpjax._collectives.guard import raise_if
from dpjax._data.batch import Batch, prefix_mask
from dpjax._train.dependence import On
from dpjax._world.compat import is_tracing
from dpjax._world.join import AXIS
from dpjax._world.mesh import replicated

_EVEN = "Or pass only batches of one size that divides evenly over devices and micro-batches."


class Blind(NamedTuple):
    """A result that padding would make wrong.

    Unless `strict`, a device or micro-batch that holds nothing but padding does it no harm.
    """

    message: str
    strict: bool
    fatal: bool = True


SCALAR_LOSS = Blind(
    "the loss is a scalar, the mean over a device's rows, and this batch is padded, so the mean "
    "would count rows twice. Return one loss per row: leave out the .mean(), and dpjax averages "
    f"over the real rows. {_EVEN}",
    strict=True,
)


class PaddingError(ValueError):
    pass


def counts_padding(on: On) -> bool:
    """Whether a value without rows comes from this device's rows, real or not."""
    return On.DATA | On.DEVICE in on and On.MASK not in on


def find_blind(scalars: Mapping[str, On], results: Sequence[On]) -> tuple[Blind, ...]:
    """The results that read the data and never the mask, where that matters."""
    blind = [
        Blind(
            f"{name} is a scalar computed without ctx.mask, and this batch is padded, so it would "
            f"count rows twice. Return one value per row, or apply ctx.mask. {_EVEN}",
            strict=False,
        )
        for name, on in scalars.items()
        if counts_padding(on)
    ]
    if any(On.SUMMED_PADDING in on or (On.GATHERED in on and On.MASK not in on) for on in results):
        message = (
            "the function sums or gathers over devices without ctx.mask, and this batch is padded, "
            "so it would count rows twice. Call every BatchNorm with mask=ctx.mask, and apply the "
            f"mask before collectives of your own. {_EVEN}"
        )
        blind.append(Blind(message, strict=True))
    return tuple(blind)


def blind_state(labels: Mapping[str, On]) -> tuple[Blind, ...]:
    message = (
        "{} is computed from a device's rows without ctx.mask, and this batch is padded, so it "
        "counts rows twice. For unsynchronised BatchNorm, use dpjax's with mask=ctx.mask."
    )
    names = [name for name, on in labels.items() if counts_padding(on)]
    return tuple(Blind(message.format(name), strict=False, fatal=False) for name in names[:1])


def refuse_padding(blind: Sequence[Blind], batch: Batch, mesh: Mesh, accumulate: int) -> None:
    """Raises on every process if `batch` is padded in a way that harms one of `blind`."""
    per_device = batch.mask.shape[0] // mesh.size
    if batch._real is not None:
        mask = prefix_mask(batch._real, per_device)
    elif not is_tracing():
        mask = np.asarray(jax.device_put(batch.mask, replicated(mesh)))
    else:

        def check(mask: jax.Array) -> None:
            for message, strict, _ in (b for b in blind if b.fatal):
                harmed = _harmed(mask[None], accumulate, strict).astype(int)
                raise_if(lax.pmax(harmed, AXIS) > 0, message)

        jax.shard_map(check, mesh=mesh, in_specs=P(AXIS), out_specs=None, check_vma=False)(
            batch.mask
        )
        return
    for message, strict, fatal in blind:
        if _harmed(mask.reshape(mesh.size, per_device), accumulate, strict):
            if fatal:
                raise PaddingError(message)
            warnings.warn(message, stacklevel=2)


def _harmed(mask: Any, accumulate: int, strict: bool) -> Any:
    xp = mask.__array_namespace__()
    mask = xp.pad(mask, ((0, 0), (0, -mask.shape[1] % accumulate)))
    micro = mask.reshape(len(mask) * accumulate, -1)
    return (~micro.all(1) & (micro.any(1) | strict)).any()
