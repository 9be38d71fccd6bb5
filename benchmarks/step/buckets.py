"""The step with `bucket_bytes="auto"` beside fixed sizes, on one host."""

from typing import Any

from benchmarks.harness import driver
from benchmarks.harness.driver import fastest, ratio, spread
from benchmarks.harness.race import Race

KIB = [256, 1024, 4096, 16384, 65536]


def main() -> None:
    parser = driver.arguments(__doc__)
    parser.add_argument("-n", type=int, default=driver.GPUS or 2, help="processes")
    args = parser.parse_args()
    rounds, sizes = (3, KIB[::2]) if args.quick else (7, KIB)
    steps: dict[str, Any] = {}
    ratios: dict[str, Any] = {}
    with driver.start("benchmarks.step.jax_worker", args.n) as job:
        for model in ["deep"] if args.quick else ["deep", "wide", "cnn", "gpt"]:
            job("forget")
            race = Race(model)
            race.enter("auto", job, "dpjax")
            for size in sizes:
                race.enter(f"{size} KiB", job, f"dpjax {size}", bucket_bytes=size << 10)
            times = race.run(rounds)
            auto, *fixed = times
            # Timed again, since the fastest of several noisy medians is too fast.
            again = race.run(3 * rounds, (auto, best := fastest(times, fixed)))
            steps[model] = {name.partition(", ")[2]: spread(ms) for name, ms in times.items()}
            ratios[model] = {"best size": best.partition(", ")[2]}
            ratios[model]["auto's time against it"] = ratio(again[auto], again[best])
    driver.report("buckets", args.out, {"Step, ms": steps, "Auto": ratios}, processes=args.n)


if __name__ == "__main__":
    main()
