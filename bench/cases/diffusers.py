"""`scheduler.step` as a pipeline calls it, against the diffusers class that each drop-in replaces."""

import functools

import torch

from bench.cases.core import DTYPES, format_size
from bench.harness import OURS, Case, Target, Workload

VIDEO, IMAGE, SMALL = (1, 16, 21, 90, 160), (1, 4096, 64), (1, 4, 8, 8)
STEPS = 20
EULER, UNIPC = f"Euler scheduler, {STEPS} steps", f"UniPC scheduler, {STEPS} steps"
SCHEDULERS = {
    EULER: ("FlowMatchEulerDiscreteScheduler", {"use_dynamic_shifting": True}),
    UNIPC: (
        "UniPCMultistepScheduler",
        {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "use_dynamic_shifting": True},
    ),
}


def build_denoising(operation, shape, dtype, device):
    """A whole solve, including `set_timesteps`, with a constant model output."""
    import diffusers

    from fmkernels.dropin import diffusers as dropin

    noise, velocity = (torch.randn(shape, device=device).to(dtype) for _ in range(2))
    name, config = SCHEDULERS[operation]

    @torch.no_grad()
    def denoise(scheduler):
        scheduler.set_timesteps(STEPS, device=device, mu=1.0)
        scheduler.set_begin_index(0)
        latents = noise
        for t in scheduler.timesteps:
            latents = scheduler.step(velocity, t, latents, return_dict=False)[0]
        return latents

    def check_result(implementation, actual):
        expected = noise.float() - velocity.float()
        tolerance = 1e-5 if dtype == torch.float32 else 0.004 if implementation == OURS else 0.05
        assert (actual - expected).norm() < tolerance * expected.norm()

    modules = {OURS: dropin, "diffusers": diffusers}
    implementations = {
        key: functools.partial(denoise, getattr(module, name)(**config)) for key, module in modules.items()
    }
    return Workload(implementations, check_result)


CASES = [
    Case(
        operation,
        format_size(shape, name),
        ["diffusers"],
        functools.partial(build_denoising, operation, shape, dtype),
    )
    for operation in SCHEDULERS
    for name, dtype in DTYPES.items()
    for shape in (SMALL, IMAGE, VIDEO)
]
TARGETS = [
    Target(EULER, [format_size(VIDEO, "bf16")], ["diffusers"], 2),
    Target(UNIPC, [format_size(VIDEO, "bf16")], ["diffusers"], 5),
    *(
        Target(operation, [format_size(shape, "bf16")], ["diffusers"], 5, "cuda")
        for operation in SCHEDULERS
        for shape in (IMAGE, VIDEO)
    ),
    *(
        Target(operation, [format_size(SMALL, name)], ["diffusers"], 1)
        for operation in SCHEDULERS
        for name in DTYPES
    ),
]
