"""Joining a JAX job in a benchmark worker."""

import os

import jax

import dpjax


def join() -> int:
    """Joins through dpjax under its launcher, and otherwise the usual way."""
    if "DPJAX_JOB" not in os.environ and int(os.environ["WORLD_SIZE"]) > 1:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        jax.distributed.initialize(
            address, size, rank, [rank], "deactivate", coordinator_bind_address=address
        )
    return dpjax.init().rank


def version() -> str:
    return f"jax {jax.__version__} on {jax.devices()[0].device_kind}"
