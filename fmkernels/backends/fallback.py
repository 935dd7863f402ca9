"""The warning for a backend that cannot load."""

import sys
import warnings


def warn_of_fallback(library_name: str, device_name: str, error: Exception, fix: str) -> None:
    """Warns that `device_name` tensors run on plain PyTorch. `fix` does not apply to Windows."""
    if sys.platform == "win32":
        fix = "run under WSL 2, since there is no build for Windows itself"
    warnings.warn(
        f"fmkernels could not load {library_name} ({error}), so {device_name} tensors run on plain PyTorch. "
        f"To fix this, {fix}.",
        RuntimeWarning,
        stacklevel=3,
    )
