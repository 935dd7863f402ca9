"""Runs commands side by side within a time budget, and writes their output to one log as it arrives."""

import contextlib
import os
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO

import psutil

ROOT = Path(__file__).parents[1]
INTERRUPT_SECONDS = 4  # An interrupted command has this long to print its summary, before it is killed.


@dataclass
class Stage:
    name: str
    command: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Phase:
    """Stages that run side by side. `time_weight` is their relative share of the budget.

    A phase of weight 0 is a prerequisite of the others. It may take any part of the budget.
    """

    time_weight: float
    stages: Sequence[Stage]


@dataclass
class StageResult:
    name: str
    status: str
    seconds: float
    lines: list[str]


def stop_process_tree(process_id: int) -> None:
    parent = psutil.Process(process_id)
    processes = [parent, *parent.children(recursive=True)]
    for signal_number in (signal.SIGINT, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)
        with contextlib.suppress(psutil.TimeoutExpired):
            parent.wait(INTERRUPT_SECONDS)


def run_stage(stage: Stage, deadline: float, log: TextIO) -> StageResult:
    if not shutil.which(stage.command[0]):
        return StageResult(stage.name, "skipped", 0, [f"{stage.command[0]} is not installed."])
    start, lines = time.monotonic(), []
    variables = {**os.environ, "PYTHONUNBUFFERED": "1", **stage.variables}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    process = subprocess.Popen(stage.command, cwd=ROOT, env=variables, **output)

    def copy_output() -> None:
        with process.stdout:
            for line in filter(None, map(str.rstrip, process.stdout)):
                lines.append(line)
                log.write(f"[{stage.name}] {line}\n")

    reader = threading.Thread(target=copy_output, daemon=True)
    reader.start()
    try:
        status = "failed" if process.wait(deadline - start) else "passed"
    except subprocess.TimeoutExpired:
        status = "timed out"
        stop_process_tree(process.pid)
        process.wait()
    reader.join(1)  # A child that outlives the command would keep the pipe open.
    return StageResult(stage.name, status, time.monotonic() - start, lines)


def run_phases(phases: Sequence[Phase], seconds: float, log_path: Path) -> Iterator[StageResult]:
    """Yields each stage's result when it ends. The time that a phase leaves unused goes to the later ones."""
    end = time.monotonic() + seconds - INTERRUPT_SECONDS
    with log_path.open("w", buffering=1) as log:
        for index, phase in enumerate(phases):
            share = phase.time_weight / sum(x.time_weight for x in phases[index:]) if phase.time_weight else 1
            deadline = end - (1 - share) * (end - time.monotonic())
            with ThreadPoolExecutor(len(phase.stages)) as pool:
                futures = [pool.submit(run_stage, stage, deadline, log) for stage in phase.stages]
                yield from (future.result() for future in as_completed(futures))
