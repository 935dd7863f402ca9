"""Runs Python in a child process, without Triton's interpreter and without a GPU."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(*arguments, **variables):
    """Returns the completed process. Triton's compiler cannot share a process with its interpreter."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", **variables}
    process = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, cwd=ROOT, timeout=900
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process
