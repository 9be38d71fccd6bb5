"""dpjax beside plain JAX on H100s, by the timeline. It compiles, and needs no GPU."""

import collections
from typing import Any

import jax

from benchmarks.gpu import programs
from benchmarks.harness import driver

MODELS = ["gpt-2", "decoder", "scanned", "resnext"]
BANDWIDTHS = [350e9, 50e9]


def peers(model: str) -> list[str]:
    """Under `jit`, SE-ResNeXt's BatchNorm is synchronised: far slower, and so not tuned."""
    names = [f"{name}, {tuning}" for name in ("pmean", "jit") for tuning in programs.TUNINGS]
    return [x for x in names if model != "resnext" or x.startswith("pmean") or x == "jit, default"]


def compare(model: str, gpus: int) -> dict[str, dict[str, Any]]:
    compiled = {name: programs.compiled(model, gpus, name) for name in ["dpjax", *peers(model)]}
    tables: dict[str, dict[str, Any]] = {}
    for bandwidth in BANDWIDTHS:
        played = {name: program.play(bandwidth) for name, program in compiled.items()}
        ours, best = played["dpjax"], min(peers(model), key=lambda name: played[name].step)
        tables[f"Modelled ms at {bandwidth / 1e9:g} GB/s (hidden)"] = {
            **{name: f"{1e3 * x.step:.2f} ({x.hidden:.0%})" for name, x in played.items()},
            "dpjax against the best": f"{ours.step / played[best].step:.3f}",
        }
    tables["Sent by each GPU, MB"] = {name: x.sent_bytes / 1e6 for name, x in played.items()}
    tables["Peak memory, GB"] = {name: f"{x.peak_bytes / 1e9:.2f}" for name, x in compiled.items()}
    return tables


def main() -> None:
    parser = driver.arguments(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS)
    args = parser.parse_args()
    tables: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for model in args.models or (["scanned"] if args.quick else MODELS):
        for gpus in [8] if args.quick else [8, 64]:
            for title, column in compare(model, gpus).items():
                tables[title][f"{model} on {gpus}"] = column
    driver.report("schedules", args.out, tables, versions=[f"jax {jax.__version__}"])


if __name__ == "__main__":
    main()
