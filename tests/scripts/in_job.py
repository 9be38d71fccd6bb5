"""Runs the tests marked `everywhere` in every process of a job."""

import sys

import pytest

import dpjax

dpjax.init()
sys.exit(pytest.main(["-xq", "-m", "everywhere", "-p", "no:cacheprovider", *sys.argv[1:]]))
