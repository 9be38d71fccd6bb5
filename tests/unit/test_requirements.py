import tomllib

from tests.jobs import ROOT


def test_jax_with_an_extra_repeats_the_lower_bound():
    """pip 23 resolves `jax[extra]` apart from `jax`, and would go back through every release."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (plain,) = (r for r in project["dependencies"] if r.startswith("jax>="))
    extras = [r for group in project["optional-dependencies"].values() for r in group]
    assert {r.partition("]")[2] for r in extras if r.startswith("jax[")} == {plain[len("jax") :]}
