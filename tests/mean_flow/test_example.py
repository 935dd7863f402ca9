import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_example_trains_a_one_step_generator(tmp_path):
    for name in ("einops", "matplotlib", "sklearn", "tqdm"):
        pytest.importorskip(name)
    script, output_path = Path(__file__).parents[2] / "examples/mean_flow.py", tmp_path / "samples.png"
    command = [sys.executable, script, "--steps", "100", "--output", output_path]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"([\d.]+)% of 1000 one-step samples", stdout)[1]) >= 90
    assert output_path.stat().st_size > 1000
