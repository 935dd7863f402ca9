"""Compiles the categorical kernels for mock GPUs: `python -m tests.discrete.machine_code TARGET...`.

It prints a JSON report by target, case and kernel. Triton's interpreter must be off.
"""

import json
import sys

import torch

from fmkernels.backends.triton import categorical_draw, categorical_loss
from tests.helpers.machine_code import inspect_kernel
from tests.helpers.mock_gpu import install_mock_gpu_driver


def launch_loss(logits, mask=None):
    tokens = torch.zeros(logits.shape[:-1], dtype=torch.long)
    losses, statistics = categorical_loss.compute_losses(logits, tokens, tokens, mask)
    categorical_loss.compute_logits_gradient(logits, tokens, tokens, mask, statistics, losses, True)


def launch_draw(logits, *options):
    tokens = torch.zeros(logits.shape[:-1], dtype=torch.long)
    categorical_draw.redraw_tokens(tokens, tokens.double(), logits, *options)


def main(targets):
    logits, launched, report = torch.empty(2, 5, 50_257, dtype=torch.bfloat16), [], {}
    cases = {
        "odd vocabulary": lambda: launch_loss(logits),
        "draw": lambda: launch_draw(logits[..., :500], None, 1.0, 1.0, False),
    }
    sm_90_cases = {
        "sliced": lambda: launch_loss(logits[:, 1:, 3:50_001]),
        "small vocabulary": lambda: launch_loss(torch.empty(2, 5, 18), torch.ones(2, 5, dtype=torch.bool)),
        "guided draw": lambda: launch_draw(*torch.empty(2, 1, 1, 9), torch.ones(1, 1), 1.0, True),
    }
    for target in targets:
        install_mock_gpu_driver(target, lambda kernel, grid, arguments: launched.append(kernel))
        categorical_loss.get_launcher.cache_clear()
        for name, launch in (cases | sm_90_cases if target == "sm_90" else cases).items():
            launched.clear()
            launch()
            report.setdefault(target, {})[name] = [
                {
                    "hash": kernel.hash,
                    "bytes": len(kernel.kernel),
                    **(inspect_kernel(kernel) if target == "sm_90" else {}),
                }
                for kernel in launched
            ]
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1:])
