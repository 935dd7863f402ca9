"""A pytest plugin for runs that may be killed, or in which a kernel may fault: `-p bench.failure_plugin`."""

import os
import sys

import pytest

CUDA_ERROR_EXIT_CODE = 70


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    """Prints a failure at once, and ends a process whose CUDA context can run no further test."""
    if not report.failed:
        return
    if "PYTEST_XDIST_WORKER" not in os.environ:
        sections = "".join(f"\n{title}:\n{text}" for title, text in report.sections)
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}{sections}", flush=True)
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(CUDA_ERROR_EXIT_CODE)  # xdist or `python -m bench` resumes in a new process.
