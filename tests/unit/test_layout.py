"""The package keeps the shape that docs/architecture.md describes."""

import ast
import graphlib
import re

from tests.jobs import ROOT

PACKAGE = ROOT / "dpjax"
MODULES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts): ast.parse(file.read_text())
    for file in PACKAGE.rglob("*.py")
    if file.name != "__init__.py"
}


def imports(module):
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "dpjax":
            names = (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
            yield from {name.removeprefix("dpjax.") for name in names} & MODULES.keys()


def test_imports_point_down_the_architecture_pages_list():
    table = (ROOT / "docs/architecture.md").read_text().split("## Layout")[1].split("\n## ")[0]
    rows = [re.findall(r"`(\w+)`", line.split("|")[1]) for line in re.findall(r"\| `.*", table)]
    depth = {name: number for number, names in enumerate(rows) for name in names}
    depth["__main__"] = -1
    for module in MODULES:
        for other in imports(module):
            assert depth[other.split(".")[0]] >= depth[module.split(".")[0]], (module, other)
    graphlib.TopologicalSorter({module: set(imports(module)) for module in MODULES}).prepare()


def test_only_the_planner_reads_how_leaves_are_treated():
    """The public functions take the options, and may only hand them on."""
    names = {"sparse", "compression", "shard_optimizer", "shard_params"}
    readers = set()
    for module, tree in MODULES.items():
        for parent in ast.walk(tree):
            for node in ast.iter_child_nodes(parent):
                handed_on = isinstance(parent, ast.Tuple | ast.Call | ast.AnnAssign)
                if isinstance(node, ast.Name) and node.id in names and not handed_on:
                    readers.add(module)
                # `TrainState.compression` is the reducers' state, and no option.
                is_field = isinstance(node, ast.Attribute) and node.attr in names
                if is_field and ast.unparse(node.value) != "state":
                    readers.add(module)
    assert readers == {"_step.options", "_step.plan"}
