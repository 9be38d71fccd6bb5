"""What `memory=` chooses for models written the obvious way, on 8 H100s. It needs no GPU."""

import collections
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax

import dpjax
from benchmarks.harness import driver
from benchmarks.workloads import textbook
from benchmarks.workloads.large_decoders import OPTIMIZER
from benchmarks.workloads.textbook import LLAMA_1_6B, LLAMA_8B, Workload

GPUS = 8
AS_WRITTEN = {"memory": math.inf}
BY_HAND = {"memory": math.inf, "shard_params": True}


def explained(workload: Workload, **options: Any) -> tuple[Any, int]:
    """The explanation, and the number of programs that were compiled for it."""
    init, step = dpjax.make_train_step(workload.loss, OPTIMIZER, **options)
    batch = jax.tree.map(lambda x: x.update(shape=(GPUS * len(x), *x.shape[1:])), workload.rows)
    compiled = []

    def count(event: str, _: float, fun_name: str = "", **__: Any) -> None:
        if event.endswith("backend_compile_duration") and "dpjax_step" in fun_name:
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        return step.explain(jax.eval_shape(init, workload.params), batch, gpus=GPUS), len(compiled)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)


def cases(group: str) -> Iterator[tuple[str, Workload, dict[str, Any]]]:
    """Each case's name, workload and options. A `memory` of "half" is half of the case before."""
    if group == "8B":
        written = textbook.decoder(LLAMA_8B, 16_384)
        yield "as written, sharded", written, BY_HAND
        yield "30 GiB", written, {"memory": "30GiB"}
        yield "the default memory", written, {}
        whole_layers = functools.partial(jax.checkpoint, prevent_cse=False)
        for tile in (2048, 4096):
            by_hand = textbook.decoder(LLAMA_8B, 16_384, whole_layers, tile)
            yield f"by hand, tiles of {tile}", by_hand, BY_HAND
    elif group == "1.6B":
        yield "128k tokens, 45 GiB", textbook.decoder(LLAMA_1_6B, 131_072), {"memory": "45GiB"}
        plain = LLAMA_1_6B._replace(fused=False)
        yield "32k tokens, plain attention", textbook.decoder(plain, 32_768), {}
    else:
        workload = getattr(textbook, group)()
        yield "as written", workload, AS_WRITTEN
        yield "half", workload, {"memory": "half"}


def main() -> None:
    parser = driver.arguments(__doc__)
    parser.add_argument("groups", nargs="*", default=["8B", "1.6B", "vit", "unet", "nnx_decoder"])
    args, peak = parser.parse_args(), 0
    table: Any = collections.defaultdict(dict)
    for group in args.groups[: 1 if args.quick else None]:
        for name, workload, options in list(cases(group))[: 2 if args.quick else None]:
            options = {"memory": peak // 2} if options.get("memory") == "half" else options
            row, (found, compiles) = f"{group}, {name}", explained(workload, **options)
            peak, chosen = found.peak_bytes, {k: x for k, x in found.choices.items() if x != 0}
            table["Fits"][row], table["GiB"][row] = found.fits, f"{peak / 2**30:.1f}"
            table["Modelled ms"][row] = f"{1e3 * found.seconds:,.1f}"
            table["Compiles"][row], table["Plan"][row] = compiles, str(chosen)
            print(f"\n{row}:", *str(found).split("\n\n")[:4], sep="\n\n", flush=True)
    driver.report("fitting", args.out, {"8 x H100": table}, versions=[f"jax {jax.__version__}"])


if __name__ == "__main__":
    main()
