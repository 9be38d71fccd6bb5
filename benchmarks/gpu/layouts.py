"""Muon, accumulation and the layouts of the state on H100s, by the timeline. It needs no GPU."""

from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

import dpjax
from benchmarks.gpu import programs
from benchmarks.workloads import large_decoders
from benchmarks.workloads.large_decoders import DECODERS, OPTIMIZER, TOKENS, loss
from dpjax._inspect.links import Cluster

ROWS = 4  # On each GPU, for 8,192 tokens.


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

        init, step = dpjax.make_train_step(loss_fn, OPTIMIZERS[optimizer], mesh=mesh, **options)
        batch = (jax.ShapeDtypeStruct((ROWS * on.gpus, TOKENS), np.int32),) * 2
        return step.lower(jax.eval_shape(init, large_decoders.shapes(DECODERS[model])), batch)

    return programs.program_for(on, lower)
