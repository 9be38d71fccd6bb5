"""What sampling from a sharded 8B decoder holds on each of 8 H100s. It needs no GPU."""

import math
import re
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh

import dpjax
from benchmarks.gpu.programs import cluster, program_for
from benchmarks.harness import driver
from benchmarks.workloads import sampler
from dpjax._core.placement import stored_shards
from dpjax._core.trees import map_named
from dpjax._execute.inference import PREDICTING, compiled, gatherer_for
from dpjax._inspect.hlo import collectives_of, parse

LLAMA_8B = sampler.shapes(layers=32, width=4096, inner=14336, keys=1024, vocabulary=128256)
GPUS, ROWS, PROMPT, NEW_TOKENS, HEAD = 8, 64, 128, 128, 128


class Figures(NamedTuple):
    """Bytes on each GPU."""

    peak: int
    shards: int
    whole_in_bfloat16: int
    gathered: int
    """What all gathers make, with each round of a loop of known length."""
    largest_float32: int


def lowered(fn: Any, params: Any, prompts: Any, mesh: Mesh) -> Any:
    """The program that `predict` runs on a state with `shard_params=True`."""
    init, _ = dpjax.make_train_step(fn, optax.sgd(0.1), mesh=mesh, shard_params=True)
    state = jax.eval_shape(init, params)
    shardings = state.origin.layout.shardings
    params = map_named(lambda path, x: x.update(sharding=shardings[path]), params, ".params")
    dims = tuple(cut and cut[0] for cut in map(stored_shards, jax.tree.leaves(params)))
    function = compiled(PREDICTING, fn, mesh, gatherer_for(mesh, dims, mesh.size), True)
    given = {name: getattr(state, name) for name in ("params", "model_state", "key", "step")}
    first_batch = given | {"passed_key": None}, np.uint32(0), np.uint32(0)
    return function.trace(first_batch, prompts)[0].lower()


def figures(params: Any, loop: str) -> Figures:
    def sample(params: Any, prompts: jax.Array, ctx: dpjax.Context) -> jax.Array:
        return sampler.sample(params, prompts, ctx.key, count=NEW_TOKENS, head=HEAD, loop=loop)

    prompts = jax.ShapeDtypeStruct((ROWS, PROMPT), np.int32)
    program = program_for(cluster(1, GPUS), lambda mesh: lowered(sample, params, prompts, mesh))
    gathers = (x for x in collectives_of(parse(program.text)) if x.kind == "all-gather")
    float32 = set(re.findall(r"\bf32\[([\d,]+)\]", program.text))
    count = sum(x.size for x in jax.tree.leaves(params))
    return Figures(
        peak=program.peak_bytes,
        shards=4 * count // GPUS,
        whole_in_bfloat16=2 * count,
        gathered=sum(x.nbytes * x.times for x in gathers),
        largest_float32=4 * max(math.prod(map(int, shape.split(","))) for shape in float32),
    )


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    table = {}
    for loop in ["while_loop"] if args.quick else ["while_loop", "scan"]:
        found = figures(LLAMA_8B, loop)._asdict()
        table[loop] = {name.replace("_", " "): f"{x / 2**30:.2f}" for name, x in found.items()}
    versions = [f"jax {jax.__version__}"]
    driver.report("sampling", args.out, {"GiB on each GPU": table}, versions=versions)


if __name__ == "__main__":
    main()
