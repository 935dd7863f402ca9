"""The torch.library ops that torch.compile, torch.export and dispatch modes see.

`fmkernels::run` validates its operands, and decomposes into torch ops or into `fmkernels::fused`, which is
one kernel. A program is passed serialized, and lazy noise as its seed, under a name that starts with "~".
Saved torch.export programs contain these schemas.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fmkernels import backends
from fmkernels._torch_compat import is_fake
from fmkernels.backends import philox
from fmkernels.formula import Program, field, program, store
from fmkernels.formula.serialization import deserialize, serialize
from fmkernels.ops import routing, validation
from fmkernels.ops.backward import BackwardPass
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.library import register_op
from fmkernels.ops.operands import to_saveable
from fmkernels.ops.plan import Plan
from fmkernels.ops.plan_cache import find_plan, store_plan
from fmkernels.ops.results import Operands, Outputs, allocate_results, get_result_dtypes

_NUMBER_TYPES: Any = (int, float, torch.SymInt, torch.SymFloat)
_MAX_MATERIALIZED_NOISE = 1 << 15
_PARAMETERS = "str program, str names, Tensor[] tensors, SymInt[] noise_shape, str? backend"
_GENERATE_NOISE = program(store(field("noise"), like=field("noise")), name="generate_noise")


def compute_revision(package: Path) -> str:
    """Returns a digest of the name and content of every Python file in `package`.

    torch.compile's disk cache identifies an op by its name and arguments. Without the digest among them, it
    would keep serving the decomposition of an earlier fmkernels.
    """
    digest = hashlib.sha256()
    for file in sorted(package.rglob("*.py")):
        digest.update(file.relative_to(package).as_posix().encode() + b"\0" + file.read_bytes())
    return digest.hexdigest()[:16]


REVISION = compute_revision(Path(__file__).parents[1])


def pack_operands(operands: Operands) -> tuple[str, list[Tensor], Sequence[int]]:
    """Numbers become tensors, since torch.compile would recompile for each value of an op's float."""
    names, tensors, noise_shapes = [], [], []
    devices = [x.device for x in operands.values() if isinstance(x, (Tensor, LazyNoise)) and x.ndim]
    device = devices[0] if devices else torch.device("cpu")
    has_float64 = any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in operands.values())
    for name, x in operands.items():
        if isinstance(x, LazyNoise):
            noise_shapes.append(x.shape)
            if x.shape != noise_shapes[0]:
                raise ValueError(
                    f"{name} has shape {list(x.shape)}, but other noise has {list(noise_shapes[0])}"
                )
            name, x = "~" + name, x.seed
        elif isinstance(x, bool):
            x = torch.full((), x, dtype=torch.bool, device=device)
        elif isinstance(x, _NUMBER_TYPES):
            x = torch.ones((), dtype=torch.float64 if has_float64 else torch.float32, device=device) * x
        if x is not None:
            names.append(name)
            tensors.append(x if isinstance(x, Tensor) else torch.as_tensor(x, device=device))
    return ",".join(names), tensors, noise_shapes[0] if noise_shapes else ()


def _unpack_arguments(
    serialized_program: str, names: str, tensors: Sequence[Tensor], noise_shape: Sequence[int]
) -> tuple[Program, dict[str, Any]]:
    return deserialize(serialized_program), {
        name.removeprefix("~"): LazyNoise(x, torch.Size(noise_shape)) if name.startswith("~") else x
        for name, x in zip(names.split(","), tensors)
    }


def run_registered(program: Program, operands: Operands, out: Outputs = ()) -> Sequence[Tensor]:
    """Implements `ops.run` through the dispatcher."""
    results = torch.ops.fmkernels.run(
        serialize(program), *pack_operands(operands), backends.forced_backend.name, REVISION
    )
    for result, output in zip(results, out):
        if output is not None:
            validation.check_out(output, result)
    return routing.copy_to_outputs(results, out)


def _should_decompose(tensor: Tensor, noise_shape: list[int]) -> bool:
    """The compiler fuses torch ops with the network's, unlike a kernel, but it generates noise slowly.

    The caller also keeps the kernel of a program on vector fields, whose hundreds of ops are slow to compile.
    """
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return is_fake(tensor) and statically_known_true(math.prod(noise_shape) <= _MAX_MATERIALIZED_NOISE)


def _decompose_run(
    serialized_program: str,
    names: str,
    tensors: list[Tensor],
    noise_shape: list[int],
    backend: str | None,
    revision: str = "",
) -> list[Tensor]:
    if routing.needs_gradient(tensors):
        tensors = [*map(to_saveable, tensors)]
    program, operands = _unpack_arguments(serialized_program, names, tensors, noise_shape)
    shape_reference = validation.check_operands(program, operands)
    with backends.use_backend(backend):
        if routing.select_program_backend(program, operands, shape_reference) == "reference" or (
            backend is None and not program.has_components and _should_decompose(tensors[0], noise_shape)
        ):
            shape, dtypes = shape_reference.shape, get_result_dtypes(program, operands)
            return routing.run_with_torch_ops(program, operands, shape, shape_reference.device, dtypes)
    operands = {
        name: routing.to_kernel_operand(x, shape_reference.device)
        for name, x in operands.items()
        if name in program.roles
    }
    return torch.ops.fmkernels.fused(serialized_program, *pack_operands(operands), backend)


def register_fused_kernel(run: Callable) -> None:
    """Implements `fmkernels::fused` with `ops.run`, which itself imports this module."""

    def launch(*arguments: Any) -> list[Tensor]:
        with backends.use_backend(arguments[-1]), torch.no_grad():
            return list(run(*_unpack_arguments(*arguments[:-1])))

    register_op(
        f"fused({_PARAMETERS}) -> Tensor[]",
        launch,
        fake=_allocate_fake_results,
        backward=_compute_gradients,
        setup_context=_setup_context,
    )


def _allocate_fake_results(*arguments: Any) -> list[Tensor]:
    program, operands = _unpack_arguments(*arguments[:-1])
    shape_reference = validation.check_operands(program, operands)
    return allocate_results(program, operands, shape_reference.shape, shape_reference.device)


def _setup_context(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    serialized_program, names, tensors, noise_shape, ctx.backend = inputs
    program, operands = _unpack_arguments(serialized_program, names, tensors, noise_shape)
    ctx.backward_pass = backward = BackwardPass(
        program, operands, validation.check_operands(program, operands).shape
    )
    backward.save_for_backward(ctx, list(operands.values()))
    ctx.mark_non_differentiable(
        *(x for i, x in enumerate(output) if i not in backward.differentiable_results)
    )
    ctx.names = list(operands)
    ctx.noise_shape_gradient = None if noise_shape else []  # torch takes an empty list for one of tensors.


def _compute_gradients(ctx: Any, grad_outputs: list[Tensor | None]) -> tuple:
    with backends.use_backend(ctx.backend):
        gradients = ctx.backward_pass.compute_gradients(ctx, grad_outputs, run_registered)
    by_name = {spec.name: gradient for spec, gradient in zip(ctx.backward_pass.specs, gradients)}
    return None, None, [by_name.get(name) for name in ctx.names], ctx.noise_shape_gradient, None


def _generate_noise(seed: Tensor, shape: list[int], backend: str | None) -> Tensor:
    """Bypasses `ops.run`, which under a transform takes the plain PyTorch route, which calls this op."""
    with backends.use_backend(backend):
        backend = backends.select_backend(seed.device)
    if backend == "reference" or 0 in shape:
        return philox.generate_normals(seed, shape).clone()
    noise = LazyNoise(seed, torch.Size(shape))
    key, values = (_GENERATE_NOISE, noise.shape, backend), [noise]
    plan = find_plan(key, values) or store_plan(
        key, values, Plan(_GENERATE_NOISE, {"noise": noise}, noise, (), backend).launch
    )
    return plan.launch(values)[0]


def _generate_batched_noise(
    info: object, in_dims: tuple, seeds: Tensor, shape: list[int], backend: str | None
) -> tuple:
    return torch.stack(
        [torch.ops.fmkernels.noise(seed, shape, backend) for seed in seeds.unbind(in_dims[0])]
    ), 0


register_op(
    f"run({_PARAMETERS}, str revision='') -> Tensor[]",
    _decompose_run,
    dispatch_keys=["CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"],
)
register_op(
    "noise(Tensor seed, SymInt[] shape, str? backend) -> Tensor",
    _generate_noise,
    fake=lambda seed, shape, backend: seed.new_empty(shape, dtype=torch.float32),
    vmap=_generate_batched_noise,
)
