"""Tests for a real NVIDIA GPU. Each runs a program, so that CUDA never starts in pytest itself."""

import os

import pytest

from tidegate._os import gpus

VISIBLE = os.environ.get("CUDA_VISIBLE_DEVICES")


@pytest.fixture(autouse=True)
def gpu(nothing_is_left, monkeypatch):
    """`make test-gpu` skips nothing, since a GPU that we miss is a fault to find."""
    if VISIBLE is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", VISIBLE)
    if not (os.environ.get("TIDEGATE_TEST_GPU") or gpus.gpu_count()):
        pytest.skip("no NVIDIA GPU was found: run `make test-gpu` where there is one")
