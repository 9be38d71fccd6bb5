"""PyTorch's `all_gather_object`, for the gather benchmark."""

import functools
from typing import Any

import torch.distributed as dist

from benchmarks.harness import worker
from benchmarks.harness.torch_job import join, version  # noqa: F401
from benchmarks.workloads import payloads

built: dict[str, Any] = {}


def build(variant: str, sizes: list[int]) -> None:
    built[variant] = payloads.rows(sizes[dist.get_rank()], dist.get_rank())


def build_objects(nbytes: int) -> None:
    built["objects"] = payloads.detections(nbytes, dist.get_rank())


def run(variant: str, count: int) -> None:
    for _ in range(count):
        dist.all_gather_object([None] * dist.get_world_size(), built[variant])


def time(variant: str, count: int) -> dict[str, float]:
    return worker.timed(functools.partial(run, variant), dist.barrier, count)
