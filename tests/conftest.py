import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")

from hypothesis import settings

settings.register_profile("quick", max_examples=12, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(config, items):
    """Tests that need several processes run only inside the jobs of test_processes.py."""
    if config.option.markexpr != "everywhere":
        items[:] = [item for item in items if not item.get_closest_marker("several")]
