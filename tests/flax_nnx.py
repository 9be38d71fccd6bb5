"""Flax NNX does not import on jax 0.12.2. There its tests skip; anywhere else that is an error."""

import importlib

import jax
import pytest

NNX_IS_BROKEN = jax.__version__ == "0.12.2"


def need_nnx():
    if NNX_IS_BROKEN:
        pytest.skip("flax.nnx needs jax!=0.12.2", allow_module_level=True)
    return importlib.import_module("flax.nnx")
