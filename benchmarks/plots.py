"""Draws the manual's plots from the benchmarks' JSON."""

import json
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.harness import driver


def bars(axes: Any, table: dict[str, dict[str, Any]]) -> None:
    """A group for each column and a bar for each row, with quartiles."""
    rows = list(dict.fromkeys(row for column in table.values() for row in column))
    for number, row in enumerate(rows):
        cells = {i: column[row] for i, column in enumerate(table.values()) if row in column}
        low, middle, high = (
            np.array([c[k] for c in cells.values()]) for k in ("q1", "median", "q3")
        )
        places = np.array(list(cells)) + 0.8 * (number + 0.5) / len(rows) - 0.4
        axes.bar(places, middle, 0.8 / len(rows), yerr=(middle - low, high - middle), label=row)
    axes.set_xticks(range(len(table)), list(table))


def overheads(axes: Any, results: dict[str, Any]) -> None:
    table = {model: c for model, c in results["Overhead, ms"].items() if "dpjax" in c}
    unit = "bare sockets" if all("bare sockets" in c for c in table.values()) else "dpjax"
    relative = {
        model: {row: {k: x / c[unit]["median"] for k, x in c[row].items()} for row in c}
        for model, c in table.items()
    }
    bars(axes, relative)
    axes.set_ylabel(f"overhead against {unit}")


def buckets(axes: Any, results: dict[str, Any]) -> None:
    for model, column in results["Step, ms"].items():
        auto = column.pop("auto")["median"]
        axes.plot(list(column), [c["median"] / auto for c in column.values()], "o-", label=model)
    axes.axhline(1, color="grey", linestyle=":", label="auto")
    axes.set(xlabel="bucket_bytes", ylabel="step time against auto")


def scaling(axes: Any, results: dict[str, Any]) -> None:
    for number, (name, column) in enumerate(results["Projected efficiency"].items()):
        style = f"C{number // 3}" + ("o-", "o--", "o:")[number % 3]
        axes.plot(list(column), list(column.values()), style, label=name)
    axes.set(xlabel="GPUs", ylabel="efficiency", ylim=(0, 1.05))


def timeline(axes: Any, results: dict[str, Any]) -> None:
    """Two rows for each step: what the GPU does, and what its link does."""
    rows = []
    for name, step in results["steps"].items():
        parts = [
            ("compute", "C0", [(0, step["step"])], 0),
            ("waiting for the link", "C3", step["stalls"], 0),
            ("a collective", "C2", step["transfers"], 1),
        ]
        for label, colour, spans, row in parts:
            bars = [(1e3 * start, 1e3 * (end - start)) for start, end in spans]
            place = len(rows) + row - 0.4, 0.8
            axes.broken_barh(bars, place, facecolor=colour, label=None if rows else label)
        rows += [name, "its link"]
    axes.set_yticks(range(len(rows)), rows)
    axes.set(xlabel="ms", ylim=(len(rows) - 0.4, -0.6))


PLOTS = {
    "step": (overheads, "One host"),
    "links": (overheads, "Two hosts at 1 Gbit/s"),
    "buckets": (buckets, "Fixed bucket sizes"),
    "scaling": (scaling, "A projection, not a measurement"),
    "timeline": (timeline, "GPT-2 small on 8 hosts of 8 H100s that share 50 GB/s, modelled"),
}


def main() -> None:
    out = driver.arguments(__doc__).parse_args().out
    for name, (draw, title) in PLOTS.items():
        if (out / f"{name}.json").exists():
            figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
            draw(axes, json.loads((out / f"{name}.json").read_text()))
            axes.set_title(title)
            figure.legend(loc="outside right center", fontsize=8, frameon=False)
            figure.savefig(out / f"{name}.png", dpi=90)


if __name__ == "__main__":
    main()
