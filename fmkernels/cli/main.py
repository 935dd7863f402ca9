"""The command line: `python -m fmkernels demo` and `python -m fmkernels check`."""

import argparse
import sys
from pathlib import Path

import torch


def _parse_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {name!r}: {error}") from None


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of at least 1; got {text!r}")
    return int(text)


def _parse_image_path(text: str) -> Path:
    path = Path(text)
    if (
        not path.parent.is_dir()
        or path.is_dir()
        or path.suffix.lower() not in (".png", ".jpg", ".pdf", ".svg")
    ):
        raise argparse.ArgumentTypeError(
            f"expected a .png, .jpg, .pdf or .svg file in an existing directory; got {text!r}"
        )
    return path


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m fmkernels", description="Fused kernels for flow matching."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train on a 2-D Gaussian mixture, sample, and save a figure")
    demo.add_argument(
        "--steps", type=_parse_positive_int, default=4000, help="training steps (default: %(default)s)"
    )
    demo.add_argument(
        "--output", type=_parse_image_path, default="demo.png", help="the image file (default: %(default)s)"
    )
    demo.add_argument("--seed", type=int, default=0)
    demo.add_argument(
        "--coupling",
        choices=["independent", "ot", "semidiscrete"],
        default="independent",
        help="how noise is paired with data: at random, or by optimal transport within each batch (ot) or "
        "over a whole data set (semidiscrete) (default: %(default)s)",
    )
    check = commands.add_parser("check", help="compare each op with the reference on this machine")
    for command in (demo, check):
        command.add_argument(
            "--device", type=_parse_device, default="cuda" if torch.cuda.is_available() else "cpu"
        )
    return parser


def main(arguments: list[str] | None = None) -> int:
    options = vars(_build_parser().parse_args(arguments))
    if options.pop("command") == "check":
        from fmkernels.cli.check import run_check

        return run_check(**options)
    try:
        from fmkernels.cli.demo import run_demo
    except ModuleNotFoundError as error:
        sys.exit(f"The demo needs {error.name}. Run: pip install matplotlib")
    run_demo(**options)
    return 0
