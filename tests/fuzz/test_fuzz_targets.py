"""Keeps the fuzzer's targets working between its runs, which are too long for the suite."""

import importlib

import pytest

from tests.fuzz import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_passes_on_its_seeds(name):
    target = importlib.import_module(f"tests.fuzz.{name}")
    seeds = list(target.seeds())
    assert seeds
    for seed in seeds:
        target.check(seed)
