"""`python -m fmkernels check`: runs each op on the user's hardware, and compares it with the exact result."""

import warnings

import torch

from fmkernels import backends
from fmkernels.backends.cpu import library
from fmkernels.cli.check_cases import CHECKS


def run_check(device: torch.device) -> int:
    """Prints a line for each op. Returns the exit status: 1 if an op raised or exceeded its tolerance."""
    backend = backends.select_backend(device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else library.instruction_set
    print(f"backend: {backend} on {device} ({hardware}), torch {torch.__version__}")
    warnings.filterwarnings("ignore", "`torch.jit.script`")  # torch.func.jvp calls it internally.
    name_width, failure_count = max(map(len, CHECKS)) + 2, 0
    for name, measure_error in CHECKS.items():
        torch.manual_seed(0)
        try:
            error = measure_error(device)
            status, detail = "ok" if error <= 1 else "MISMATCH", f"error is {error:.2f} of the tolerance"
        except Exception as exception:
            status, detail = "ERROR", f"{type(exception).__name__}: {exception}"
        failure_count += status != "ok"
        print(f"{name:<{name_width}}{status:<10}{detail}", flush=True)
    return int(failure_count > 0)
