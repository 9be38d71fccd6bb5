"""The worker of the ablations: another benchmark's worker, with one optimisation patched out."""

import contextlib
import importlib
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks.harness.jax_job import join, version  # noqa: F401
from dpjax._embeddings import lazy_update, row_grads
from dpjax._host import wire, zero_copy
from dpjax._reducers import gloo


def copied(array: jax.Array) -> np.ndarray:
    """What `zero_copy.writable` would have to do through JAX's public interface."""
    own = np.asarray(array.addressable_data(0))
    copy = zero_copy.aligned(own.size)
    copy[:] = own
    return copy


# For each optimisation: the modules that look its function up, its name, and what replaces it.
PATCHES = {
    "chunked update": ([lazy_update], "chunk_rows", lambda grad: 0),
    "prefetch": ([lazy_update, row_grads], "after_loading", lambda indices, table, rows: indices),
    "zero-copy receive": ([wire], "writable", copied),
    "cached send buffer": ([zero_copy], "_shared", lambda size: None),
    "keep-alive": ([gloo], "keep_alive", lambda x, total, topology: total),
    "pairwise exchange": ([gloo], "can_exchange", lambda link: False),
}


def without(optimisation: str | None, subject: str, function: str, *args: Any) -> Any:
    """Calls `function` of the JAX worker in `benchmarks.<subject>`. None patches nothing."""
    worker = importlib.import_module(f"benchmarks.{subject}.jax_worker")
    with contextlib.ExitStack() as stack:
        if optimisation:
            modules, name, replacement = PATCHES[optimisation]
            for module in modules:
                stack.enter_context(mock.patch.object(module, name, replacement))
        return getattr(worker, function)(*args)
