"""The entry point of every op. On small inputs the host's time is the whole cost, so it caches plans.

Validation and planning happen once for each operand signature. After that, a call evaluates one guard,
allocates the results and launches the kernel.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fmkernels._torch_compat import get_dispatch_mode_count, is_cpp_fake_mode_active
from fmkernels.formula import Program
from fmkernels.ops import eager, registered
from fmkernels.ops.plan_cache import latest_plans, plans, store_plan
from fmkernels.ops.results import Operands, Outputs


def run(program: Program, operands: Operands, out: Outputs = ()) -> Sequence[Tensor]:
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
    if (plan := latest_plans.get(program)) and (values := plan.bind(operands, out)):
        return plan.launch(values)
    return _run_with_other_plan(program, operands, out)


def _run_with_other_plan(program: Program, operands: Operands, out: Outputs) -> Sequence[Tensor]:
    key = program, getattr(next(iter(operands.values())), "shape", None)
    for plan in plans.get(key, ()):
        if values := plan.bind(operands, out):
            latest_plans[program] = plan
            return plan.launch(values)
    operands = {name: value for name, value in operands.items() if name in program.roles}
    launch = eager.prepare_runner(program, operands, out, run)
    latest_plans[program] = store_plan(key, operands, launch, out)
    return launch([*operands.values(), *out])


registered.register_fused_kernel(run)
