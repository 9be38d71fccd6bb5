"""How soon a slow loader is named, and whether an even job names any rank."""

import re
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import driver

FEEDS = ("shard", "shard_batches", "reads the loss")


def run(*args: object) -> str:
    job = ["-m", "dpjax", "run", "-n", 2, Path(__file__).with_name("uneven_job.py"), *args]
    command = [sys.executable, *map(str, job)]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


def seconds_until_named(feed: str, delay: float) -> float | str:
    output = run(feed, delay, 600 if delay < 1 else 100)
    if not (found := re.search(r"dpjax: (ranks? \d+).* waiting", output)):
        return "not named"
    seconds = float(re.findall(r"at ([\d.]+)\n", output[: found.start()])[-1])
    return seconds if found[1] == "rank 1" else f"wrong: {found[0]}"


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    feeds, steps = (FEEDS[:1], 300) if args.quick else (FEEDS, 3000)
    columns = {
        f"Seconds until named, {delay:.0%} longer steps": {
            feed: seconds_until_named(feed, delay) for feed in feeds
        }
        for delay in (0.3, 2)
    }
    columns[f"Ranks named in {steps:,} even steps"] = {
        feed: run(feed, 0, steps).count("waiting") for feed in feeds
    }
    driver.report("slow_loaders", args.out, {"Loop": columns})


if __name__ == "__main__":
    main()
