"""The entry point of every op. On small inputs the host's time is the whole cost, so it caches plans.

Validation and planning happen once for each operand signature. After that, a call evaluates one guard for
each operand, allocates the results and launches the kernel.
"""

from operator import call
from typing import Any

from torch import is_grad_enabled
from torch.compiler import is_dynamo_compiling

from fmkernels._torch_compat import get_dispatch_mode_count, is_cpp_fake_mode_active, is_forward_ad_active
from fmkernels.backends import forced_backend
from fmkernels.formula import Program
from fmkernels.ops import eager, registered
from fmkernels.ops.plan_cache import CachedPlan, find_plan, store_plan
from fmkernels.ops.results import Operands, Outputs


def run(program: Program, operands: Operands, out: Outputs = ()) -> Any:
    """Runs `program` in one pass over its fields.

    Args:
        program: The result of `formula.program`.
        operands: Each input by name. The first must be a field, and error messages compare the others with
            it. Names that the program does not have are ignored.
        out: Empty, or a tensor or None for each result. A tensor may be one of the inputs.

    Returns:
        A sequence with a tensor for each result.

    Raises:
        TypeError, ValueError: an operand has the wrong type, dtype, shape or device.
    """
    if is_dynamo_compiling() or get_dispatch_mode_count() or is_cpp_fake_mode_active():
        return registered.run_registered(program, operands, out)
    values = [*operands.values(), *out]
    shape = getattr(values[0], "shape", None)
    key = program, shape, len(out), forced_backend.name, is_grad_enabled(), is_forward_ad_active(), *operands
    plan = find_plan(key, values) or store_plan(
        key, values, eager.prepare_runner(program, operands, out, run)
    )
    return plan.launch(values)


def bind_program(program: Program, names: list[str]) -> eager.Runner:
    """`run` for an eager loop, as a function of one list: the operands `names`, then the entries of `out`.

    It evaluates only the guards of its latest plan, so the grad mode and the backend must not change between
    its calls.
    """
    plan: CachedPlan | None = None

    def run_bound(values: list) -> Any:
        nonlocal plan
        if plan and len(values) == len(plan.guards) and all(map(call, plan.guards, values)):
            return plan.launch(values)
        out = values[len(names) :]
        results = run(program, dict(zip(names, values)), out)
        if not (get_dispatch_mode_count() or is_cpp_fake_mode_active()):
            modes = forced_backend.name, is_grad_enabled(), is_forward_ad_active()
            plan = find_plan((program, values[0].shape, len(out), *modes, *names), values)
        return results

    return run_bound


registered.register_fused_kernel(run)
