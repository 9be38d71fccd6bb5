"""Muon, accumulation and the layouts of the state on H100s, by the timeline. It needs no GPU."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

import dpjax
from benchmarks.gpu import programs
from benchmarks.harness import driver
from benchmarks.workloads import large_decoders
from benchmarks.workloads.large_decoders import DECODERS, OPTIMIZER, TOKENS, loss
from dpjax._inspect.links import Cluster

ROWS = 4  # On each GPU, for 8,192 tokens.
LAYOUTS: dict[str, dict[str, Any]] = {
    "replicated": {},
    "shard_optimizer": {"shard_optimizer": True},
    "shard_params=8": {"shard_params": 8},
    "shard_params": {"shard_params": True},
}
ACCUMULATING = "replicated", "shard_params"


def in_layers(params: Any) -> Any:
    """Muon is for the layers' matrices. Tables and scales take Adam, as Muon's authors advise."""

    def axes(path: Any, x: Any) -> Any:
        name = jax.tree_util.keystr(path)
        is_matrix = "layers" in name and "norm" not in name
        return optax.contrib.MuonDimensionNumbers(x.ndim - 2, x.ndim - 1) if is_matrix else None

    return jax.tree.map_with_path(axes, params)


OPTIMIZERS = {
    "AdamW": OPTIMIZER,
    "Muon": optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.contrib.muon(1e-2, weight_decay=1e-4, muon_weight_dimension_numbers=in_layers),
    ),
}


def compiled(model: str, on: Cluster, optimizer: str, **options: Any) -> programs.Program:
    def lower(mesh: Mesh) -> Any:
        def loss_fn(params: Any, batch: Any) -> jax.Array:
            return loss(params, batch, fused=DECODERS[model].fused)

        as_written = {"mesh": mesh, "memory": math.inf} | options
        init, step = dpjax.make_train_step(loss_fn, OPTIMIZERS[optimizer], **as_written)
        batch = (jax.ShapeDtypeStruct((ROWS * on.gpus, TOKENS), np.int32),) * 2
        return step.lower(jax.eval_shape(init, large_decoders.shapes(DECODERS[model])), batch)

    return programs.program_for(on, lower)


def cases(on: Cluster) -> Iterator[tuple[str, str, str, dict[str, Any]]]:
    """Each case's name, model, optimizer and options."""
    for layout, options in LAYOUTS.items():
        if on.hosts == 1 and layout == "shard_params=8":
            continue
        for optimizer in OPTIMIZERS:
            yield f"{layout}, {optimizer}", "1.3B", optimizer, options
        if layout in ACCUMULATING:
            yield f"{layout}, AdamW, accumulate=4", "1.3B", "AdamW", options | {"accumulate": 4}
    for optimizer in OPTIMIZERS if on.hosts == 1 else ():
        yield f"unrolled, replicated, {optimizer}", "1.3B, unrolled", optimizer, {}


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    tables: Any = collections.defaultdict(lambda: collections.defaultdict(dict))
    for on in [programs.cluster(1), programs.cluster(8)][: 1 if args.quick else None]:
        for name, model, optimizer, options in list(cases(on))[: 2 if args.quick else None]:
            program, column = compiled(model, on, optimizer, **options), programs.named(on)
            for title, bandwidth in {"Modelled ms": None, "Modelled ms at 50 GB/s": 50e9}.items():
                tables[title][column][name] = f"{1e3 * program.play(bandwidth).step:.1f}"
            tables["Leaving each host, GB"][column][name] = program.play().host_bytes / 1e9
            tables["Peak memory, GiB"][column][name] = program.peak_bytes / 2**30
    driver.report("layouts", args.out, tables, versions=[f"jax {jax.__version__}"])


if __name__ == "__main__":
    main()
