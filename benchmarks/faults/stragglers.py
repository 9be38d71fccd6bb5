"""How soon a slow rank is named, whether an even job names any, and what looking costs."""

import os
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import driver

FEEDS = ("shard", "shard_batches", "reads the loss")
CASES = [(cause, feed, "sleeps") for feed in FEEDS for cause in ("step", "loader")]
CASES += [(cause, "shard", "computes") for cause in ("step", "loader", "core")]
CASES += [("core", "lockstep", "computes")]


def run(*args: object, **env: str) -> str:
    job = ["-m", "dpjax", "run", "-n", 2, Path(__file__).with_name("uneven_job.py"), *args]
    command, env = [sys.executable, *map(str, job)], os.environ | env
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, env=env)


def named_after(first: int, cause: str, feed: str, work: str) -> int | str:
    """The steps that rank 0 had started, from the first slow one until it named the cause."""
    output = run(cause, first, first + 300, feed, work)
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
        title: {", ".join(case): named_after(first, *case) for case in cases}
        for title, first in {"slow from the start": 0, "slow from step 250": 250}.items()
    }
    steps, even = 300 if args.quick else 10_000, {}
    for work in ("sleeps", "computes"):
        output = run("none", 0, steps, "shard", work)
        accused = re.findall(".*keeps the others waiting.*", output)
        print(*accused, sep="\n")
        even[work] = {"a step, ms": 1e3 * seconds(output)[0], "ranks named": len(accused)}

    def loop(value: str) -> float:
        return seconds(run("none", 0, 100, "shard", "sleeps", DPJAX_FIND_SLOW_RANKS=value))[1]

    times = driver.interleave(
        {"1": lambda: loop("1"), "0": lambda: loop("0")}, 2 if args.quick else 5
    )
    step = even["sleeps"]["a step, ms"] / 1e3
    cost = driver.spread([(a - b) / step for a, b in zip(times["1"], times["0"], strict=True)])
    tables = {"Steps until named": named, f"{steps:,} even steps": even}
    driver.report("stragglers", args.out, tables | {"Cost": {"steps": {"the first survey": cost}}})


if __name__ == "__main__":
    main()
