"""A projection, not a measurement: the timelines of steps compiled for up to 512 H100s."""

from typing import Any

from benchmarks.gpu import programs
from benchmarks.harness import driver

MODELS = {"GPT-2 small": "gpt-2"}
# A ring enters a host once for each of its network cards, so their rates add up.
NETWORKS = {"8 x 400 Gbit/s": 400e9, "400 Gbit/s": 50e9, "100 Gbit/s": 12.5e9}


def efficiencies(model: str, sizes: list[int]) -> dict[str, dict[str, float]]:
    """The step without communication over the step on many GPUs, with the same batch on each."""
    clusters = [programs.cluster(1, 1), *(programs.cluster(gpus // 8) for gpus in sizes)]
    compiled = {on.gpus: programs.compiled(model, on, "dpjax") for on in clusters}

    def step(gpus: int, between_hosts: float) -> float:
        return compiled[gpus].play(between_hosts if gpus > 8 else None).step

    # XLA may compile the slower kernels for one GPU, which would put efficiencies above 1.
    ideal = min(program.play().compute for program in compiled.values())
    return {
        network: {str(gpus): ideal / step(gpus, bandwidth) for gpus in sizes}
        for network, bandwidth in NETWORKS.items()
    }


def spans(variant: str) -> dict[str, Any]:
    """For the plot of one step."""
    timeline = programs.compiled("gpt-2", programs.cluster(8), variant).play(50e9)
    return {"step": timeline.step, "transfers": timeline.transfers, "stalls": timeline.stalls}


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    projection = {
        f"{name}, {network}": column
        for name, model in list(MODELS.items())[: 1 if args.quick else None]
        for network, column in efficiencies(model, [64] if args.quick else [8, 64, 512]).items()
    }
    driver.report("scaling", args.out, {"Projected efficiency": projection})
    steps = {"dpjax": spans("dpjax"), "plain jit, tuned": spans("jit, small buckets")}
    driver.report("timeline", args.out, {}, steps=steps)


if __name__ == "__main__":
    main()
