"""The memory that saving or restoring a sharded 7B state needs on 16 H100s. It needs no GPU."""

import jax

import dpjax
from benchmarks.harness import driver
from benchmarks.workloads.large_decoders import DECODERS, OPTIMIZER, loss, shapes
from dpjax._checkpoints.checksums import sums
from dpjax._checkpoints.loading import with_shardings
from dpjax._inspect.imagined import QUICK_COMPILE, imagined_mesh


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    init, _ = dpjax.make_train_step(loss, OPTIMIZER, mesh=imagined_mesh(16), shard_params=True)
    leaves = jax.tree.leaves(with_shardings(jax.eval_shape(init, shapes(DECODERS["7B"]))))
    # Orbax copies shards as they are, so the checksums are the only program of either.
    lowered = sums.lower(leaves, (None,) * len(leaves), (False,) * len(leaves))
    memory = lowered.compile(QUICK_COMPILE).memory_analysis()
    sizes = {"state": memory.argument_size_in_bytes, "temporaries": memory.temp_size_in_bytes}
    table = {"MB on each GPU": {name: size / 1e6 for name, size in sizes.items()}}
    driver.report("gpu-checkpoints", args.out, {"A save or a restore": table})


if __name__ == "__main__":
    main()
