import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# The tests spend their time compiling, and need no fast machine code.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# So that no test writes a secret into the home of whoever runs it.
os.environ.setdefault("DPJAX_SECRET", os.urandom(16).hex())

import pytest
from hypothesis import settings

pytest_plugins = ["tests.as_on_gpus"]

settings.register_profile("quick", max_examples=12, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
SLOW = ("drill", "slow", "system", "thorough")


def is_quick_run(config):
    """Tests that are asked for by path, keyword or marker all run."""
    named = config.args_source is config.ArgsSource.ARGS
    return not (config.option.full or named or config.option.keyword or config.option.markexpr)


@pytest.hookimpl(tryfirst=True)  # Before -m reads the markers.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("several") and config.option.markexpr != "everywhere":
            item.add_marker("slow")
            item.add_marker(pytest.mark.skip("runs in the jobs of multiprocess/test_processes.py"))
    firsts = set({(item.path, item.originalname): item for item in reversed(items)}.values())
    for item in items:
        is_quick = item in firsts or item.get_closest_marker("quick")
        if not is_quick or any(map(item.get_closest_marker, SLOW)):
            item.add_marker("slow")
    slow = [item for item in items if item.get_closest_marker("slow")]
    if is_quick_run(config):
        deselect(config, items, set(slow))
    elif config.option.share:
        index, count = map(int, config.option.share.split("/"))
        drills = [item for item in items if item.get_closest_marker("drill")]
        cases = [item for item in items if item not in firsts and item not in drills]
        for own in (drills, cases):
            deselect(config, items, set(own) - set(own[index % count :: count]))


def deselect(config, items, unwanted):
    config.hook.pytest_deselected(items=list(unwanted))
    items[:] = [item for item in items if item not in unwanted]


def pytest_terminal_summary(terminalreporter, config):
    for reports in terminalreporter.stats.values():
        for report in (x for x in reports if getattr(x, "when", None) == "call"):
            for name, text in report.user_properties:
                if name == "summary":
                    terminalreporter.write_line(text)
    if is_quick_run(config):
        terminalreporter.write_line("This was the quick run. --full adds the slow tests and cases.")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="add the slow tests and cases")
    parser.addoption(
        "--share",
        metavar="I/N",
        help="every Nth from the Ith of the drills, and of tests' further cases",
    )
    parser.addoption("--all", action="store_true", help="a system test that skips is a failure")
    parser.addoption("--as-on-gpus", action="store_true", help="run the program that GPUs get")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("system") and item.config.getoption("--all"):
        report.outcome = "failed"
    return report
