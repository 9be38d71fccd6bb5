"""PyTorch DDP with `Embedding(sparse=True)`, for the sparse benchmark."""

import functools
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.harness import worker
from benchmarks.harness.torch_job import join, version  # noqa: F401
from benchmarks.workloads import embeddings

built: dict[str, list[Any]] = {}
torch.sparse.check_sparse_tensor_invariants.disable()


class Model(torch.nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        start = torch.full((rows, embeddings.WIDTH), embeddings.START)
        self.table = torch.nn.Embedding.from_pretrained(start, freeze=False, sparse=True)
        self.out = torch.nn.Parameter(torch.tensor(embeddings.READ_OUT))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.table(ids) @ self.out


def build(name: str, variant: str, rows: int) -> None:
    model = DistributedDataParallel(Model(rows), init_sync=False)
    optimizer = torch.optim.Adagrad(
        model.parameters(), embeddings.RATE, initial_accumulator_value=1e-4, eps=0
    )
    built[name] = [model, optimizer, None]
    use_ids(name, "uniform")
    run(name, 2)


def use_ids(name: str, kind: str) -> None:
    batches = embeddings.batches(kind, built[name][0].module.table.num_embeddings, dist.get_rank())
    built[name][2] = [(torch.tensor(ids).long(), torch.tensor(y)) for ids, y in batches]


def first_rows(name: str) -> np.ndarray:
    return built[name][0].module.table.weight[:1000].detach().numpy().copy()


def run(name: str, count: int) -> None:
    model, optimizer, batches = built[name]
    for _ in range(count):
        ids, y = batches[0]
        optimizer.zero_grad()
        ((model(ids) - y) ** 2).mean().backward()
        optimizer.step()
        batches.append(batches.pop(0))


def time(name: str, count: int) -> dict[str, float]:
    return worker.timed(functools.partial(run, name), dist.barrier, count)
