"""One model's measured step, beside plain JAX, PyTorch DDP and the timeline's prediction."""

import contextlib

from benchmarks.harness import driver
from benchmarks.harness.race import Race

JAX_VARIANTS = ["dpjax", "jit", "pmean"]


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    model, processes = ("gpt-2", driver.GPUS) if driver.GPUS else ("deep", 2)
    race = Race(model)
    with contextlib.ExitStack() as stack:
        jobs = {"jax": stack.enter_context(driver.start("benchmarks.step.jax_worker", processes))}
        for variant in JAX_VARIANTS:
            race.enter("jax", jobs["jax"], variant)
        if args.torch != "none":
            torch = driver.start("benchmarks.step.torch_worker", processes, "both", args.torch)
            jobs["torch"] = stack.enter_context(torch)
            race.enter("torch", jobs["torch"], "DDP 25 MB")
        times = race.run(3 if args.quick else 9)
        modelled = {f"{x}, jax": jobs["jax"]("modelled", x)[0] for x in JAX_VARIANTS}
        versions = [job("version")[0] for job in jobs.values()]
    print(f"{model} in {processes} processes, with {' and '.join(versions)}.")
    columns = {
        "measured, ms": {name: driver.spread(values) for name, values in times.items()},
        "modelled for H100s, ms": modelled,
        "dpjax's time against it": {
            name: driver.ratio(times["dpjax, jax"], values) for name, values in times.items()
        },
    }
    driver.report("measured", args.out, {"Step": columns}, versions=versions)


if __name__ == "__main__":
    main()
