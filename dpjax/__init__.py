"""Exact, fast data-parallel training for JAX."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dpjax import host, linen, testing
    from dpjax import nnx as nnx
    from dpjax._checkpoints.manager import Checkpoints
    from dpjax._collectives.low_rank import PowerSGD
    from dpjax._collectives.ragged import Ragged, all_gather_ragged
    from dpjax._collectives.reduce import all_reduce
    from dpjax._collectives.sparse import SparseRows, sparse_all_reduce
    from dpjax._data.batch import Batch
    from dpjax._data.batches import batches
    from dpjax._data.loaders import shard_batches
    from dpjax._data.shard import shard
    from dpjax._loss.types import Context, Output
    from dpjax._progress import progress
    from dpjax._train.custom import value_and_grad
    from dpjax._train.evaluate import evaluate, predict
    from dpjax._train.state import TrainState
    from dpjax._train.step import make_train_step
    from dpjax._world.join import World, init

# Names load on first use, so that the launcher starts without JAX.
_HOMES = {
    "Batch": "_data.batch",
    "Checkpoints": "_checkpoints.manager",
    "Context": "_loss.types",
    "Output": "_loss.types",
    "PowerSGD": "_collectives.low_rank",
    "Ragged": "_collectives.ragged",
    "SparseRows": "_collectives.sparse",
    "TrainState": "_train.state",
    "World": "_world.join",
    "all_gather_ragged": "_collectives.ragged",
    "all_reduce": "_collectives.reduce",
    "batches": "_data.batches",
    "evaluate": "_train.evaluate",
    "init": "_world.join",
    "make_train_step": "_train.step",
    "predict": "_train.evaluate",
    "progress": "_progress",
    "shard": "_data.shard",
    "shard_batches": "_data.loaders",
    "sparse_all_reduce": "_collectives.sparse",
    "value_and_grad": "_train.custom",
}

# Without "nnx": `help` and `import *` load all of these, and flax.nnx fails on some JAX releases.
__all__ = [
    "Batch",
    "Checkpoints",
    "Context",
    "Output",
    "PowerSGD",
    "Ragged",
    "SparseRows",
    "TrainState",
    "World",
    "all_gather_ragged",
    "all_reduce",
    "batches",
    "evaluate",
    "host",
    "init",
    "linen",
    "make_train_step",
    "predict",
    "progress",
    "shard",
    "shard_batches",
    "sparse_all_reduce",
    "testing",
    "value_and_grad",
]


def __getattr__(name: str) -> object:
    if name not in __all__ and name != "nnx":
        raise AttributeError(f"module 'dpjax' has no attribute {name!r}")
    module = importlib.import_module(f"dpjax.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
