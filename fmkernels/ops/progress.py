"""The progress bar of the samplers and of the semi-discrete fit."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm


def open_progress_bar(
    total: int | None = None, description: str | None = None, *, is_enabled: bool = True
) -> "tqdm":
    """Returns a tqdm bar, which is a context manager. torch.compile cannot trace it, even if disabled."""
    from tqdm.auto import tqdm  # In a notebook, this import loads ipywidgets or warns that it is missing.

    return tqdm(total=total, desc=description, disable=not is_enabled)
