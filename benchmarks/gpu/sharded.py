"""Sharded parameters beside hand-tuned `jit` on H100s, by the timeline. It needs no GPU."""

import collections
import functools
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import dpjax
from benchmarks.gpu.programs import Program, cluster, program_for
from benchmarks.harness import driver
from benchmarks.workloads import large_decoders
from benchmarks.workloads.large_decoders import DECODERS, OPTIMIZER, TOKENS, loss
from dpjax._execute.xla_options import compiler_options

# The model, the GPUs, and how many of them share one copy.
CASES = [("7B", 8, 8), ("7B", 64, 64), ("7B", 64, 8), ("70B", 64, 64), ("unrolled", 8, 8)]
OURS = {"dpjax": None, "dpjax, bf16 sums": "bf16"}
PEERS = ["jit, default options", "jit, tuned, by inputs", "jit, tuned, by the longer axis"]
HYBRID_PEERS = ["jit, tuned, by inputs, large collectives"]


def plain(params: Any, batch: Any, mesh: Mesh, group: int, variant: str) -> Any:
    """With constraints on every product's result. Tuned, it has dpjax's options for one group."""
    mesh = Mesh(mesh.devices.reshape(-1, group), ("group", "shard"))
    rows = NamedSharding(mesh, P(mesh.axis_names))

    def sharding(x: Any) -> NamedSharding:
        if x.size < 1 << 20:
            return NamedSharding(mesh, P())
        last = "longer" in variant and x.shape[-1] > x.shape[-2]
        axis = x.ndim - 1 if last else x.ndim - 2
        return NamedSharding(mesh, P(*[None] * axis, "shard"))

    def step(state: Any, batch: Any) -> Any:
        by_rows = functools.partial(jax.lax.with_sharding_constraint, shardings=rows)
        value, grads = jax.value_and_grad(loss)(state[0], batch, by_rows)
        updates, opt_state = OPTIMIZER.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), value

    state = params, jax.eval_shape(OPTIMIZER.init, params)
    shardings = jax.tree.map(sharding, state)
    options = compiler_options("gpu", mesh.size if "large" in variant else group)
    return jax.jit(
        step,
        in_shardings=(shardings, rows),
        out_shardings=(shardings, None),
        donate_argnums=0,
        compiler_options=options if "tuned" in variant else {},
    ).lower(state, batch)


def compiled(model: str, gpus: int, group: int, variant: str) -> Program:
    params = large_decoders.shapes(DECODERS[model])
    batch = (jax.ShapeDtypeStruct((gpus, TOKENS), np.int32),) * 2

    def lower(mesh: Mesh) -> Any:
        if variant not in OURS:
            return plain(params, batch, mesh, group, variant)
        options: Any = {"mesh": mesh, "shard_params": group, "compression": OURS[variant]}
        init, step = dpjax.make_train_step(lambda p, batch: loss(p, batch), OPTIMIZER, **options)
        return step.lower(jax.eval_shape(init, params), batch)

    return program_for(cluster(gpus // 8), lower)


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    tables: Any = collections.defaultdict(lambda: collections.defaultdict(dict))
    for model, gpus, group in CASES[: 1 if args.quick else None]:
        column = f"{model} on {gpus}" + (f", groups of {group}" if group < gpus else "")
        for variant in [*OURS, *PEERS, *(HYBRID_PEERS if group < gpus else [])]:
            program = compiled(model, gpus, group, variant)
            played = program.play()
            times = f"{1e3 * played.step:.1f} ({1e3 * played.exposed:.1f})"
            tables["Modelled ms (exposed)"][column][variant] = times
            tables["Peak memory, GiB"][column][variant] = f"{program.peak_bytes / 2**30:.2f}"
            tables["Sent by each GPU, GB"][column][variant] = played.sent_bytes / 1e9
    driver.report("sharded-on-gpus", args.out, tables, versions=[f"jax {jax.__version__}"])


if __name__ == "__main__":
    main()
