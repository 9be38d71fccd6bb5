"""Held-out accuracy of the MNIST example in two processes, with each compression."""

import re
import subprocess
import sys

from benchmarks.harness import driver


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    command = [sys.executable, "-m", "dpjax", "run", "-n", str(min(2, driver.GPUS or 2))]
    command += [str(driver.ROOT / "examples/mnist.py"), "--epochs", "1" if args.quick else "10"]
    table = {}
    for name in ("none", "bf16", "fp16", "powersgd"):
        output = subprocess.check_output([*command, "--compression", name], text=True)
        table[name] = float(re.findall(r"accuracy ([\d.]+)%", output)[-1])
    driver.report("accuracy", args.out, {"Compression": {"accuracy, %": table}})


if __name__ == "__main__":
    main()
