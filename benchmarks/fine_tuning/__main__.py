"""The LoRA example on two processes: bytes on the wire, resident memory, and ten checkpoints."""

import functools
import os
import tempfile
from pathlib import Path

from benchmarks.harness import driver


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    if "DPJAX_BENCHMARK_ISOLATED" not in os.environ:  # While there is still a network.
        import huggingface_hub

        files = ["config.json", "model.safetensors"]
        os.environ["MODEL"] = huggingface_hub.snapshot_download(
            "distilbert/distilgpt2", allow_patterns=files
        )
    driver.isolate()
    worker = "benchmarks.fine_tuning.jax_worker"
    with driver.start(worker, 2) as job, tempfile.TemporaryDirectory() as folder:
        sizes = job("build", os.environ["MODEL"])[0]
        # In an all-reduce of two processes, each sends the array's size.
        sent = driver.wire_megabytes(functools.partial(job, "run", 4), 4) / 2
        job("save", folder, 10)
        stored = sum(x.stat().st_size for x in Path(folder).rglob("*") if x.is_file()) / 1e6
    sizes |= {"sent by a process in a step": sent, "ten checkpoints": stored}
    driver.report("fine-tuning", args.out, {"LoRA on distilgpt2": {"MB": sizes}})


if __name__ == "__main__":
    main()
