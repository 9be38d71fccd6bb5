"""How soon a slow rank is named, whether an even job names any, and what looking costs."""

import os
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import driver

FEEDS = ("shard", "shard_batches", "reads the loss")
CASES = [(cause, feed) for feed in FEEDS for cause in ("step", "loader")]
CASES += [("core", "shard"), ("core", "lockstep"), ("loader", "lockstep"), ("step", "lockstep")]


def run(*args: object, **env: str) -> str:
    job = ["-m", "dpjax", "run", "-n", 2, Path(__file__).with_name("uneven_job.py"), *args]
    command, env = [sys.executable, *map(str, job)], os.environ | env
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, env=env)


def named_after(cause: str, first: int, feed: str) -> int | str:
    """The steps that rank 0 had started, from the first slow one until it named the cause."""
    output = run(cause, first, first + 250, feed)
    if not (found := re.search(r"dpjax: (ranks? \d+).* waiting: its (\w+)", output)):
        return "not named"
    steps = int(re.findall(r"step (\d+)\n", output[: found.start()])[-1]) + 1 - first
    expected = "rank 1", "loader" if cause == "loader" else "step"
    return steps if found.groups() == expected and steps > 0 else f"wrong: {found[0]}"


def seconds(output: str) -> list[float]:
    """Of one step, and of the loop."""
    return list(map(float, re.findall(r"seconds (.*)", output)[0].split()))


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    cases = CASES[:2] if args.quick else CASES
    named = {
        title: {f"{cause}, {feed}": named_after(cause, first, feed) for cause, feed in cases}
        for title, first in {"slow from the start": 0, "slow from step 250": 250}.items()
    }
    even = run("none", 0, steps := 300 if args.quick else 10_000)

    def loop(value: str) -> float:
        return seconds(run("none", 0, 100, DPJAX_FIND_SLOW_RANKS=value))[1]

    times = driver.interleave(
        {"1": lambda: loop("1"), "0": lambda: loop("0")}, 2 if args.quick else 5
    )
    step = seconds(even)[0]
    rest = {
        "a step, ms": 1e3 * step,
        f"ranks named in {steps:,} even steps": even.count("keeps the others waiting"),
        "steps that a survey costs": driver.spread(
            [(on - off) / step for on, off in zip(times["1"], times["0"], strict=True)]
        ),
    }
    driver.report("stragglers", args.out, {"Steps until named": named, "Even job": {"value": rest}})


if __name__ == "__main__":
    main()
