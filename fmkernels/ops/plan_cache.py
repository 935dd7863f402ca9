"""Caches a plan for each operand signature, so that a repeated call evaluates one guard and launches.

A guard compares each tensor's type, sizes, strides, dtype, device and `requires_grad`, each other value's
type, the forced backend and the autograd modes. The key must hold all else that a plan depends on.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, is_grad_enabled

from fmkernels._torch_compat import is_forward_ad_active, make_tensor_guard
from fmkernels.backends import forced_backend
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.results import Outputs
from fmkernels.ops.tracing import is_addressable

type Arguments = Mapping[str, object] | Sequence[object]

type Binder = Callable[[Arguments, Outputs], list | None]
"""Returns a new list of the operands followed by the entries of `out`, or None if the guard rejects them."""

_MODE_GETTERS = {
    "forced_backend": forced_backend,
    "is_forward_ad_active": is_forward_ad_active,
    "is_grad_enabled": is_grad_enabled,
}


@dataclass(slots=True)
class CachedPlan:
    bind: Binder
    launch: Callable


MAX_CACHE_KEYS, MAX_PLANS_PER_KEY = 1024, 32
plans: dict[Hashable, list[CachedPlan]] = {}

latest_plans: dict[Hashable, CachedPlan] = {}
"""The plan of each program's latest call, which `run` tries before it builds a key."""


def clear_plans() -> None:
    plans.clear()
    latest_plans.clear()


def _compile_binder(values_by_source: dict[str, object], output_count: int) -> Binder:
    """Generates straight-line code, which takes half the time of calling a predicate for each value.

    For a tensor, a number and another tensor, the guard ends in `type(v1) is types[1] and check(v0, v2)`.
    """
    conditions = [
        f"forced_backend.name == {forced_backend.name!r}"
        if forced_backend.name
        else "not forced_backend.name",
        "is_forward_ad_active()" if is_forward_ad_active() else "not is_forward_ad_active()",
    ]
    tensors: dict[Tensor, str] = {}  # A tensor is hashed by identity, and `check` rejects a repeated one.
    for index, value in enumerate(values_by_source.values()):
        name = f"v{index}"
        if not isinstance(value, Tensor):
            conditions.append(f"type({name}) is types[{index}]")
        if isinstance(value, LazyNoise):
            conditions.append(f"{name}.shape == {tuple(value.shape)}")
            value, name = value.seed, f"{name}.seed"
        if isinstance(value, Tensor) and tensors.setdefault(value, name) != name:
            conditions.append(f"{name} is {tensors[value]}")
    if any(tensor.requires_grad for tensor in tensors):
        conditions.append(f"is_grad_enabled() is {is_grad_enabled()}")
    conditions.append(f"check({', '.join(tensors.values())})")

    names = [f"v{index}" for index in range(len(values_by_source))]
    lines = [
        "def bind(operands, out):",
        f"if len(out) != {output_count}: return None" if output_count else "if out: return None",
        *[f"{name} = {source}" for name, source in zip(names, values_by_source)],
        f"return [{', '.join(names)}] if {' and '.join(conditions)} else None",
    ]
    types = [*map(type, values_by_source.values())]
    namespace: dict = {"types": types, "check": make_tensor_guard(*tensors), **_MODE_GETTERS}
    exec("\n    ".join(lines), namespace)
    return namespace["bind"]


def find_plan(key: Hashable, operands: Arguments) -> CachedPlan | None:
    """Returns the plan under `key` whose guard accepts `operands`. The key determines their number."""
    for plan in plans.get(key, ()):
        if plan.bind(operands, ()):
            return plan
    return None


def store_plan(key: Hashable, operands: Arguments, launch: Callable, out: Outputs = ()) -> CachedPlan:
    """Returns a plan for `launch`. It is cached unless a value is a wrapped, subclassed or fake tensor."""
    items = operands.items() if isinstance(operands, Mapping) else enumerate(operands)
    values_by_source = {f"operands[{name!r}]": value for name, value in items}
    values_by_source |= {f"out[{index}]": value for index, value in enumerate(out)}
    if not all(map(is_addressable, values_by_source.values())):
        return CachedPlan(lambda operands, out: None, launch)
    if len(plans) >= MAX_CACHE_KEYS:
        clear_plans()
    plan = CachedPlan(_compile_binder(values_by_source, len(out)), launch)
    plans[key] = [plan, *plans.get(key, ())[: MAX_PLANS_PER_KEY - 1]]
    return plan
