"""What the limit on collectives in flight costs on H100s, by the timeline. It needs no GPU."""

import collections
from typing import Any
from unittest import mock

import jax

from benchmarks.gpu import programs, sharded
from benchmarks.harness import driver
from dpjax._execute import xla_options
from dpjax._schedule import order

LIMITS = [1, 2, 4, 256]
_OPTION = "xla_gpu_experimental_parallel_collective_overlap_limit"
CASES = {
    "scanned on 8 x 8, one network card": (
        lambda: programs.compiled("scanned", programs.cluster(8), "dpjax"),
        50e9,
    ),
    "decoder on 8 x 8, one network card": (
        lambda: programs.compiled("decoder", programs.cluster(8), "dpjax"),
        50e9,
    ),
    "7B on 8, shard_params": (lambda: sharded.compiled("7B", 8, 8, "dpjax"), None),
}


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    table: Any = collections.defaultdict(dict)
    for limit in LIMITS:
        with (
            mock.patch.dict(xla_options._EARLY_STARTS, {_OPTION: limit}),
            mock.patch.object(order, "_WINDOW", max(1, limit - 1)),
        ):
            for name, (build, bandwidth) in list(CASES.items())[: 1 if args.quick else None]:
                played = build().play(bandwidth)
                table[f"limit {limit}"][name] = f"{1e3 * played.step:.2f} ({played.most_in_flight})"
    tables = {"Modelled ms (most in flight)": table}
    driver.report("in-flight", args.out, tables, versions=[f"jax {jax.__version__}"])


if __name__ == "__main__":
    main()
