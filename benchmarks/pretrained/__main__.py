"""What each of four processes holds and reads while they load and export 1 GB of safetensors."""

import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.numpy

from benchmarks.harness import driver

WIDTH, HIDDEN, VOCABULARY = 1024, 4096, 32_000


def decoder(layers: int) -> dict[str, np.ndarray]:
    """Random bits in the shapes of a decoder's bfloat16 weights."""
    layer = dict.fromkeys(["q", "k", "v", "o"], (WIDTH, WIDTH))
    layer |= {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    layer |= {"norm": (WIDTH,)}
    shapes = {f"layers.{i}.{name}": x for i in range(layers) for name, x in layer.items()}
    shapes["embedding"] = (VOCABULARY, WIDTH)
    rng = np.random.default_rng(0)
    return {
        name: rng.integers(2**16, size=shape, dtype=np.uint16).view(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }


def main() -> None:
    args = driver.arguments(__doc__).parse_args()
    tensors = decoder(4 if args.quick else 28)
    megabytes = [x.nbytes / 1e6 for x in tensors.values()]
    with tempfile.TemporaryDirectory() as folder:
        safetensors.numpy.save_file(tensors, f"{folder}/model.safetensors")
        with driver.start("benchmarks.pretrained.jax_worker", 4) as job:
            results = job("load_and_export", folder, f"{folder}/export")
        exported = {}
        for file in Path(folder).glob("export/*.safetensors"):
            exported |= safetensors.numpy.load_file(file)
    if any(exported[name].tobytes() != x.tobytes() for name, x in tensors.items()):
        raise SystemExit("the export differs from the model")
    table = {f"Process {rank}": result for rank, result in enumerate(results)}
    title = f"A model of {sum(megabytes):,.0f} MB, whose largest tensor has {max(megabytes):.0f} MB"
    driver.report("pretrained", args.out, {title: table})


if __name__ == "__main__":
    main()
