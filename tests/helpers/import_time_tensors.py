"""Finds tensors that test modules create at import.

On a GPU the `backend` fixtures set the default device, so such a tensor is left on the CPU.
"""

import traceback
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

TESTS_DIRECTORY = str(Path(__file__).parents[1])


class ImportTimeTensorRecorder(TorchFunctionMode):
    """While active, records {file: line} for each test file whose own code creates a non-scalar tensor."""

    def __init__(self):
        super().__init__()
        self.lines = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.ndim:
            frames = (item for item in traceback.walk_stack(None) if item[0].f_code.co_name == "<module>")
            frame, line = next(frames, (None, 0))
            if frame and frame.f_code.co_filename.startswith(TESTS_DIRECTORY):
                self.lines.setdefault(frame.f_code.co_filename, line)
        return result

    def find_locations(self, test_file):
        """The `file:line` of each creation in `test_file`, or in a helper module that it may import."""
        return [
            f"{file}:{line}"
            for file, line in self.lines.items()
            if file == str(test_file) or not Path(file).name.startswith("test_")
        ]
