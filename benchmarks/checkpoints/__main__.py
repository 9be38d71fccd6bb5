"""How long a save holds training up, beside plain Orbax, on two processes."""

import functools
import tempfile

from benchmarks.harness import driver


def main() -> None:
    args, table = driver.arguments(__doc__).parse_args(), {}
    with driver.start("benchmarks.checkpoints.jax_worker", 2) as job:
        for layout in ("replicated", "sharded"):
            with tempfile.TemporaryDirectory() as folder:

                def held(variant: str) -> float:
                    return max(job("held_up", variant))

                job("build", layout == "sharded", folder)
                timers = {name: functools.partial(held, name) for name in ("dpjax", "Orbax")}
                driver.interleave(timers, 1)
                times = driver.interleave(timers, 3 if args.quick else 31)
                job("close")
            table[layout] = {name: driver.spread(x) for name, x in times.items()}
            table[layout]["ratio"] = driver.ratio(*times.values())
    driver.report("checkpoints", args.out, {"Held up, ms": table})


if __name__ == "__main__":
    main()
