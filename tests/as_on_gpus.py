"""Lets CPU devices run the program that GPUs would."""

import dataclasses
import math

import pytest

from dpjax._core.topology import link_of


@pytest.fixture
def as_on_gpus(monkeypatch):
    """In hosts of two, on a link so quick that a small model has many buckets and owners."""

    def link(_, devices, __):
        return dataclasses.replace(
            link_of("gpu", devices, math.gcd(devices, 2)), latency=2e-10, flops=1e6
        )

    monkeypatch.setattr("dpjax._runtime.mesh.link_of", link)
    monkeypatch.setattr("dpjax._collectives.ragged.traced_platform", lambda: "gpu")
    monkeypatch.setattr("dpjax._step.plan.memory_of", lambda _: 1 << 30)
    # An old XLA would not keep the schedule, but it gives the same values.
    monkeypatch.setattr("dpjax._step.plan.starts_early", lambda: True)


@pytest.fixture(autouse=True)
def every_test_as_on_gpus(request):
    if request.config.getoption("--as-on-gpus"):
        request.getfixturevalue("as_on_gpus")
        # GPUs always have a limit, so each of their steps goes through the search.
        patch = request.getfixturevalue("monkeypatch")
        patch.setattr("dpjax._step.options.memory_of", lambda _: 1 << 33)
