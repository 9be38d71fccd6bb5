"""dpjax beside plain JAX on GPUs, by the timeline. It compiles, and needs no GPU."""

import collections
from typing import Any

import jax

from benchmarks.gpu import programs
from benchmarks.gpu.programs import cluster
from benchmarks.harness import driver
from dpjax._inspect.links import Cluster

ONE_HOST, MANY_HOSTS = cluster(1), cluster(8)
CLUSTERS = {
    "decoder": [
        MANY_HOSTS,
        cluster(4, 4),
        ONE_HOST,
        cluster(1, 4, "RTX PRO 6000"),
        cluster(1, 8, "RTX PRO 6000"),
    ],
    "gpt-2": [MANY_HOSTS, ONE_HOST],
    "scanned": [MANY_HOSTS, ONE_HOST],
    "resnext": [MANY_HOSTS],
}
NETWORKS = {"one network card": 50e9, "eight network cards": 400e9}


def peers(model: str) -> list[str]:
    """Under `jit`, SE-ResNeXt's BatchNorm is synchronised, and so is not the same model."""
    names = [f"{name}, {tuning}" for name in ("pmean", "jit") for tuning in programs.TUNINGS]
    return [x for x in names if model != "resnext" or x.startswith("pmean")]


def compare(model: str, on: Cluster) -> dict[str, dict[str, Any]]:
    compiled = {name: programs.compiled(model, on, name) for name in ["dpjax", *peers(model)]}
    tables: dict[str, dict[str, Any]] = {}
    for network, bandwidth in NETWORKS.items() if on.hosts > 1 else [("one host", None)]:
        played = {name: program.play(bandwidth) for name, program in compiled.items()}
        ours, best = played["dpjax"], min(peers(model), key=lambda name: played[name].step)
        tables[f"Modelled ms with {network} (hidden)"] = {
            **{name: f"{1e3 * x.step:.2f} ({x.hidden:.0%})" for name, x in played.items()},
            "dpjax against the best": f"{ours.step / played[best].step:.3f}",
        }
    tables["Leaving each host, MB"] = {name: x.host_bytes / 1e6 for name, x in played.items()}
    tables["Peak memory, GB"] = {name: f"{x.peak_bytes / 1e9:.2f}" for name, x in compiled.items()}
    return tables


def main() -> None:
    parser = driver.arguments(__doc__)
    parser.add_argument("--models", nargs="+", choices=list(CLUSTERS))
    args = parser.parse_args()
    tables: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for model in args.models or (["scanned"] if args.quick else CLUSTERS):
        for on in CLUSTERS[model][: 1 if args.quick else None]:
            for title, column in compare(model, on).items():
                tables[title][f"{model} on {programs.named(on)}"] = column
    driver.report("schedules", args.out, tables, versions=[f"jax {jax.__version__}"])


if __name__ == "__main__":
    main()
