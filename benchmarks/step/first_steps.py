"""A model of many small leaves beside hand-written JAX in the same job, from the first step on."""

from benchmarks.harness import driver

# With turns of ten steps, the machine's drift moves a ratio by a tenth.
_STEPS_PER_TURN = 2


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    ratios: dict[str, list[float]] = {"steps 2 to 101": [], "steps 102 to 601": []}
    for _ in range(3 if args.quick else 5):
        with driver.start("benchmarks.step.first_steps_worker", 2) as job:
            job("build")
            timers = {name: job.timer(name, _STEPS_PER_TURN) for name in ("dpjax", "pmean")}
            for name, turns in zip(ratios, (50, 250), strict=True):
                # Totals, so that a check which holds up one step in many is counted.
                times = driver.interleave(timers, turns)
                ratios[name].append(sum(times["dpjax"]) / sum(times["pmean"]))
    column = {name: driver.spread(values) for name, values in ratios.items()}
    driver.report("first_steps", args.out, {"240 leaves": {"dpjax / pmean": column}})


if __name__ == "__main__":
    main()
