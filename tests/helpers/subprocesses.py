"""Runs Python in a child process, without Triton's interpreter."""

import functools
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(*arguments, **variables):
    """Returns the completed process, which sees no GPU unless `variables` has CUDA_VISIBLE_DEVICES."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", **variables}
    process = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, cwd=ROOT, timeout=900
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def run_in_new_process(test):
    """Decorates a GPU test that takes no fixtures, and whose result depends on the process's CUDA state."""

    @functools.wraps(test)
    def run_test():
        source = f"from {test.__module__} import {test.__name__} as test; test.__wrapped__()"
        run_python("-c", source, CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0"))

    return run_test
