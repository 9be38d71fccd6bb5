"""Exact, fast data-parallel training for JAX."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dpjax import host, linen, testing
    from dpjax import nnx as nnx
    from dpjax._checkpoints.loading import load_params
    from dpjax._checkpoints.manager import Checkpoints
    from dpjax._collectives.all_reduce import all_reduce
    from dpjax._collectives.ragged import Ragged, all_gather_ragged
    from dpjax._collectives.sparse_rows import SparseRows, sparse_all_reduce
    from dpjax._core.per_row import PerRow
    from dpjax._core.state import TrainState
    from dpjax._data.batch import Batch
    from dpjax._data.batches import batches
    from dpjax._data.shard import shard
    from dpjax._data.shard_batches import shard_batches
    from dpjax._execute.evaluate import evaluate, predict
    from dpjax._loss.types import Context, Output
    from dpjax._partition.rows.rowwise import rowwise
    from dpjax._progress import progress
    from dpjax._reducers.powersgd import PowerSGD
    from dpjax._runtime.world import World, init
    from dpjax._safetensors.load import load_safetensors
    from dpjax._safetensors.save import save_safetensors
    from dpjax._step.train_step import make_train_step
    from dpjax._step.value_and_grad import value_and_grad

# Names load on first use, so that the launcher starts without JAX.
_HOMES = {
    "Batch": "_data.batch",
    "Checkpoints": "_checkpoints.manager",
    "Context": "_loss.types",
    "Output": "_loss.types",
    "PerRow": "_core.per_row",
    "PowerSGD": "_reducers.powersgd",
    "Ragged": "_collectives.ragged",
    "SparseRows": "_collectives.sparse_rows",
    "TrainState": "_core.state",
    "World": "_runtime.world",
    "all_gather_ragged": "_collectives.ragged",
    "all_reduce": "_collectives.all_reduce",
    "batches": "_data.batches",
    "evaluate": "_execute.evaluate",
    "init": "_runtime.world",
    "load_params": "_checkpoints.loading",
    "load_safetensors": "_safetensors.load",
    "make_train_step": "_step.train_step",
    "predict": "_execute.evaluate",
    "progress": "_progress",
    "rowwise": "_partition.rows.rowwise",
    "save_safetensors": "_safetensors.save",
    "shard": "_data.shard",
    "shard_batches": "_data.shard_batches",
    "sparse_all_reduce": "_collectives.sparse_rows",
    "value_and_grad": "_step.value_and_grad",
}

# Without "nnx": `help` and `import *` load all of these, and flax.nnx fails on some JAX releases.
__all__ = [
    "Batch",
    "Checkpoints",
    "Context",
    "Output",
    "PerRow",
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
    "load_params",
    "load_safetensors",
    "make_train_step",
    "predict",
    "progress",
    "rowwise",
    "save_safetensors",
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
