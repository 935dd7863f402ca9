"""Compiles the categorical kernels for mock GPUs: `python -m tests.discrete.machine_code TARGET...`.

It prints a JSON report by target, case and kernel. Triton's interpreter must be off.
"""

import json
import sys

import torch

from fmkernels.backends.draw_options import DrawOptions
from fmkernels.backends.triton import categorical_draw, categorical_loss
from tests.helpers.machine_code import inspect_kernel
from tests.helpers.mock_gpu import install_mock_gpu_driver


def launch_loss(logits, mask=None, is_cross_entropy=False):
    tokens = torch.zeros(logits.shape[:-1], dtype=torch.long)
    losses, statistics = categorical_loss.compute_losses(logits, tokens, tokens, mask, is_cross_entropy)
    categorical_loss.compute_logits_gradient(
        logits, tokens, tokens, mask, is_cross_entropy, statistics, losses, "padded"
    )


def launch_draw(logits, uncond=None, guidance=1.0, **options):
    tokens = torch.zeros(logits.shape[:-1], dtype=torch.long)
    categorical_draw.draw_tokens(tokens, tokens.double(), logits, uncond, guidance, DrawOptions(**options))


def main(targets):
    logits, launched, report = torch.empty(2, 5, 50_257, dtype=torch.bfloat16), [], {}
    cases = {
        "odd vocabulary": lambda: launch_loss(logits),
        "draw": lambda: launch_draw(logits[..., :500], top_k=5, top_p=0.9, score="margin"),
    }
    sm_90_cases = {
        "sliced": lambda: launch_loss(logits[:, 1:, 3:50_001]),
        "small vocabulary": lambda: launch_loss(torch.empty(2, 5, 18), torch.ones(2, 5, dtype=torch.bool)),
        "guided draw": lambda: launch_draw(*torch.empty(2, 1, 1, 9), torch.ones(1, 1), score="entropy"),
        "probability draw": lambda: launch_draw(torch.empty(1, 9), is_probability=True),
        "confidence draw": lambda: launch_draw(logits, score="confidence"),
        "cross entropy": lambda: launch_loss(logits, torch.ones(2, 5, dtype=torch.bool), True),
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
