import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# The tests spend their time compiling, and need no fast machine code.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")

import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=12, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
SLOW = ("newest", "slow", "system")


def pytest_collection_modifyitems(config, items):
    # Tests that need several processes run only inside the jobs of test_processes.py.
    if config.option.markexpr != "everywhere":
        items[:] = [item for item in items if not item.get_closest_marker("several")]
    if config.option.quick or config.option.rest:
        firsts = {(item.path, item.originalname): item for item in reversed(items)}.values()
        quick = {item for item in firsts if not any(map(item.get_closest_marker, SLOW))}
        chosen = quick if config.option.quick else set(items) - quick
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="one case of each test but the slow ones")
    parser.addoption("--rest", action="store_true", help="all that --quick leaves out")
    parser.addoption("--all", action="store_true", help="a system test that skips is a failure")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("system") and item.config.getoption("--all"):
        report.outcome = "failed"
    return report
