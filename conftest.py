"""Fixtures and markers that all tests share."""

import ctypes.util
import os
import shutil
import sys

import pytest
import torch

REQUIREMENTS = {
    "compiler": ("a C++ compiler", lambda: shutil.which(os.environ.get("CXX", "g++"))),
    "egl": ("EGL", lambda: ctypes.util.find_library("EGL")),
    "xvfb": ("xvfb-run", lambda: shutil.which("xvfb-run")),
}


def pytest_addoption(parser):
    parser.addoption("--compile-edits", action="store_true", help="compile each edit to C++ (slow)")
    parser.addoption("--full-lab", action="store_true", help="run the lab solved and hosted (slow)")


def pytest_configure(config):
    for marker, (description, _) in REQUIREMENTS.items():
        config.addinivalue_line("markers", f"{marker}: needs {description}")


def pytest_runtest_setup(item):
    """Skip a test whose system requirement is missing. CI installs them all, and skips none."""
    for marker, (description, is_available) in REQUIREMENTS.items():
        if item.get_closest_marker(marker) and not os.environ.get("CI") and not is_available():
            pytest.skip(f"needs {description}")


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    torch.set_num_threads(1)
