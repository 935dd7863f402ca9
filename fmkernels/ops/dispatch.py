"""The entry point of every op. On small inputs the host's time is the whole cost, so it caches plans.

Validation and planning happen once for each operand signature. After that, a call evaluates one guard for
each operand, allocates the results and launches the kernel.
"""

import functools
from collections.abc import Callable
from operator import call
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from fmkernels._torch_compat import (
    get_dispatch_mode_count,
    is_cpp_fake_mode_active,
    is_forward_ad_active,
    make_tensor_guard,
)
from fmkernels.backends import forced_backend
from fmkernels.formula import Program
from fmkernels.ops import eager, registered, routing
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.results import Operands, Outputs

type Guard = Callable[[Any], bool]

MAX_CACHE_KEYS, MAX_PLANS_PER_KEY = 1024, 32
plans: dict[tuple, list[tuple[list[Guard], eager.Runner]]] = {}


def _make_guard(value: Any) -> Guard:
    if isinstance(value, Tensor):
        return make_tensor_guard(value)
    kind = type(value)
    if isinstance(value, LazyNoise):
        shape, seed_guard = value.shape, make_tensor_guard(value.seed)
        return lambda x: type(x) is kind and x.shape == shape and seed_guard(x.seed)
    return functools.partial(type.__instancecheck__, kind)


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
    for guards, runner in plans.get(key, ()):
        if all(map(call, guards, values)):
            return runner(values)

    runner = eager.prepare_runner(program, operands, out, run)
    if all(map(routing.is_addressable, values)):
        if len(plans) >= MAX_CACHE_KEYS:
            plans.clear()
        plans[key] = [([*map(_make_guard, values)], runner), *plans.get(key, ())[: MAX_PLANS_PER_KEY - 1]]
    return runner(values)


def bind_program(program: Program, names: list[str]) -> eager.Runner:
    """`run` for an eager loop, as a function of one list: the operands `names`, then the entries of `out`.

    It evaluates only the guards of its latest plan, so the grad mode and the backend must not change between
    its calls.
    """
    guards: list[Guard] = []
    runner: Any = None

    def run_bound(values: list) -> Any:
        nonlocal guards, runner
        if len(values) == len(guards) and all(map(call, guards, values)):
            return runner(values)
        out = values[len(names) :]
        results = run(program, dict(zip(names, values)), out)
        if not (get_dispatch_mode_count() or is_cpp_fake_mode_active()):
            modes = forced_backend.name, is_grad_enabled(), is_forward_ad_active()
            candidates = plans.get((program, values[0].shape, len(out), *modes, *names), ())
            guards, runner = next((x for x in candidates if all(map(call, x[0], values))), ([], None))
        return results

    return run_bound


registered.register_fused_kernel(run)
