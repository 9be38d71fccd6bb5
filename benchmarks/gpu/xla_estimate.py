"""The timeline beside XLA's own estimate of the same programs, for eight H100s on NVLink.

XLA prints its estimate to the log, so each program is compiled in a process of its own.
"""

import os
import re
import subprocess
import sys

from benchmarks.harness import driver

_SCRIPT = """
import sys
from benchmarks.gpu.programs import cluster, compiled
timeline = compiled(sys.argv[1], cluster(1), sys.argv[2]).play()
print(timeline.step, timeline.exposed)
"""
_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "0",
    "TF_CPP_VMODULE": "latency_hiding_scheduler=1",
    # dpjax turns it off, and XLA's other estimator does not count in units of time.
    "XLA_FLAGS": "--xla_gpu_enable_analytical_sol_latency_estimator=true",
}


def estimates(model: str, variant: str) -> dict[str, float]:
    command = [sys.executable, "-c", _SCRIPT, model, variant]
    done = subprocess.run(command, env=os.environ | _ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr[-2000:])
    step, exposed = (1e3 * float(x) for x in done.stdout.split())
    log = done.stderr.rsplit("For computation: main", 1)[1]

    def logged(name: str) -> float:
        return float(re.findall(rf"{name}: (\S+)", log)[0]) / 1e3  # A cycle is a microsecond.

    return {
        "step, timeline": step,
        "step, XLA": logged("Total cycles"),
        "exposed, timeline": exposed,
        "exposed, XLA": logged("Total wasted cycles"),
    }


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    variants = ["dpjax"] if args.quick else ["dpjax", "jit, default", "pmean, default"]
    table = {variant: estimates("gpt-2", variant) for variant in variants}
    driver.report("xla_estimate", args.out, {"GPT-2 small, modelled ms": table})


if __name__ == "__main__":
    main()
