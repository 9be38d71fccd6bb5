"""A projection, not a measurement: scaling to 1,024 GPUs by the cost model.

The same model is checked against the CPU steps that `step` and `step.links` have measured.
"""

import dataclasses
import json
from typing import Any

import jax
import numpy as np

from benchmarks.harness import driver
from benchmarks.step.links import PAYLOAD
from benchmarks.workloads import models
from dpjax._collectives.buckets import plan_buckets
from dpjax._collectives.cost_model import bucket_limits
from dpjax._core.topology import Link, link_of

GPUS = [4, 8, 16, 64, 256, 1024]
# The one-GPU step in seconds. The first is the published 20.78 images/s; the others are assumed.
CASES = {
    "SE-ResNeXt-152, 770 ms": ("resnext", 16 / 20.78),
    "SE-ResNeXt-152, 60 ms": ("resnext", 0.06),
    "GPT-2 small, 30 ms": ("gpt-2", 0.03),
}
BACKWARD = 0.6  # Of a step.


def predicted_overhead(
    model: str, step: float, link: Link, bandwidth: float | None = None
) -> float:
    """Seconds. Gradients appear evenly over the backward pass, and buckets are reduced in turn."""
    leaves = [jax.ShapeDtypeStruct(shape, np.float32) for shape in models.shapes(model)[::-1]]
    total = int(1e6 * models.megabytes(model))
    plan = plan_buckets(dict(enumerate(leaves)), bucket_limits("auto", link, total))
    real = dataclasses.replace(link, bandwidth=bandwidth or link.bandwidth)
    backward = BACKWARD * step if link.overlaps else 0
    made = free = 0.0
    for bucket in plan:
        made += backward * bucket.nbytes / total
        free = max(free, made) + real.seconds(bucket.nbytes)
    return free - backward


def check(results: dict[str, Any], job: str, hosts: int, bandwidth: float | None) -> dict[str, Any]:
    return {
        model: "{:.3g} / {:.3g}".format(
            1e3
            * predicted_overhead(
                model,
                steps[f"no communication, {job}"]["median"] / 1e3,
                link_of("cpu", 2, hosts),
                bandwidth,
            ),
            results["Overhead, ms"][model]["dpjax"]["median"],
        )
        for model, steps in results["Step, ms"].items()
        if f"no communication, {job}" in steps
    }


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    projection = {}
    for name, (model, step) in CASES.items():
        for network, bandwidth in {"8 x 400 Gbit/s": None, "100 Gbit/s": 12e9}.items():
            projection[f"{name}, {network}"] = {
                str(n): step
                / (step + predicted_overhead(model, step, link_of("gpu", n), n > 8 and bandwidth))
                for n in GPUS
            }
    checks = {}
    if (args.out / "step.json").exists() and not driver.GPUS:
        checks["loopback"] = check(
            json.loads((args.out / "step.json").read_text()), "dpjax run", 1, None
        )
    if (args.out / "links.json").exists():
        results = json.loads((args.out / "links.json").read_text())
        checks["1 Gbit/s"] = check(results, "jax", 2, 125e6 * PAYLOAD)
    tables = {"Projected efficiency": projection, "CPU overhead, predicted / measured ms": checks}
    driver.report("scaling", args.out, tables)


if __name__ == "__main__":
    main()
