"""Caches a plan for each operand signature, so that a repeated call evaluates one guard for each operand.

A guard compares a tensor's type, sizes, strides, dtype, device and `requires_grad`, and any other value's
type. The key must hold everything else that the plan depends on, such as options and the forced backend.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from operator import call
from typing import Any, NamedTuple

from torch import Tensor

from fmkernels._torch_compat import make_tensor_guard
from fmkernels.ops.lazy import LazyNoise
from fmkernels.ops.tracing import is_addressable

type Guard = Callable[[Any], bool]


class CachedPlan(NamedTuple):
    guards: list[Guard]
    launch: Callable


MAX_CACHE_KEYS, MAX_PLANS_PER_KEY = 1024, 32
plans: dict[Hashable, list[CachedPlan]] = {}


def _make_guard(value: object) -> Guard:
    if isinstance(value, Tensor):
        return make_tensor_guard(value)
    kind = type(value)
    if isinstance(value, LazyNoise):
        shape, device, seed_guard = value.shape, value.device, make_tensor_guard(value.seed)
        return lambda x: type(x) is kind and x.shape == shape and x.device == device and seed_guard(x.seed)
    return functools.partial(type.__instancecheck__, kind)


def find_plan(key: Hashable, values: Sequence[object]) -> CachedPlan | None:
    """Returns the plan under `key` whose guards accept `values`. The key determines their number."""
    for plan in plans.get(key, ()):
        if all(map(call, plan.guards, values)):
            return plan
    return None


def store_plan(key: Hashable, values: Sequence[object], launch: Callable) -> CachedPlan:
    """Returns a plan for `launch`. It is cached unless a value is a wrapped, subclassed or fake tensor."""
    if not all(map(is_addressable, values)):
        return CachedPlan([], launch)
    if len(plans) >= MAX_CACHE_KEYS:
        plans.clear()
    plan = CachedPlan([*map(_make_guard, values)], launch)
    plans[key] = [plan, *plans.get(key, ())[: MAX_PLANS_PER_KEY - 1]]
    return plan
