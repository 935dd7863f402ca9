"""After any change that alters the result of `sample`, GraphSampler returns the new result or raises."""

import array
import collections
import contextvars
import dataclasses
import enum
import functools
import os
import sqlite3
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import fmkernels as fm

GAIN = 1.0
settings_module = types.ModuleType("settings")


class Holder:
    def __init__(self, value=1.0):
        self.value = value


@dataclasses.dataclass(slots=True)
class SlotHolder:
    value: object


class AttributeDict(dict):
    pass


def assert_change_is_seen(model, apply_change, **options):
    sampler, x = fm.GraphSampler(model, steps=2, **options), torch.ones(2, 3)
    before = sampler(x)
    assert_close(sampler(x), before)
    assert sampler.graph_count == 1
    apply_change()
    expected = fm.sample(model, x, steps=2)
    assert not expected.equal(before)
    assert_close([sampler(x), sampler(x)], [expected] * 2)
    assert sampler.graph_count == 2


def set_value(target):
    return lambda: setattr(target, "value", 2.0)


def create_attribute_case(target):
    target.value = 1.0
    return lambda: target.value, set_value(target)


def create_item_case(target, key=0):
    def set_item():
        target[key] = 2.0

    return lambda: float(target[key]), set_item


def create_inherited_attribute_case(target_name):
    base = type("Base", (), {"value": 1.0})
    subclass = type("Subclass", (base,), {})
    instance = subclass()
    return lambda: instance.value, set_value(
        {"base": base, "subclass": subclass, "self": instance}[target_name]
    )


def create_moved_entry_case():
    first, second = {"a": 1.0, "b": 1.0}, {"c": 1.0}

    def move_entry():
        entries = {"b": first.pop("b"), **second}
        second.clear()
        second.update(entries)

    return lambda: len(first) + 2 * len(second), move_entry


def create_renamed_key_case():
    values = {"a": 2.0}
    return lambda: values.get("b", 1.0), lambda: values.update(b=values.pop("a"))


def create_reordered_case():
    values = collections.OrderedDict(a=1.0, b=2.0)
    return lambda: next(iter(values.values())), lambda: values.move_to_end("a")


def create_decorated_case():
    config = Holder(Holder(Holder(Holder())))

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def read_gain():
        return config.value.value.value.value

    return read_gain, set_value(config.value.value.value)


def create_computed_name_case():
    holder = types.SimpleNamespace(config_0=Holder())
    return lambda index=0: getattr(holder, f"config_{index}").value, set_value(holder.config_0)


def create_weak_reference_case():
    reference = weakref.ref(holder := Holder())
    return lambda: reference().value, set_value(holder)


def create_context_variable_case():
    variable = contextvars.ContextVar("gain", default=1.0)
    return lambda: variable.get(), lambda: variable.set(2.0)


def create_cached_object_case(maxsize):
    get_config = functools.lru_cache(maxsize)(lambda: Holder())
    return lambda: get_config().value, lambda: set_value(get_config())()


def create_cleared_cache_case(maxsize):
    gains = iter([1.0, 2.0])
    get_gain = functools.lru_cache(maxsize)(lambda: next(gains))
    return get_gain, get_gain.cache_clear


def create_replaced_method_case():
    cls = type("Gain", (), {"__call__": lambda self: 1.0})
    return cls(), lambda: setattr(cls, "__call__", lambda self: 2.0)


def create_default_argument_case():
    def read_gain(*, gain=1.0):
        return gain

    return read_gain, lambda: read_gain.__kwdefaults__.update(gain=2.0)


def create_set_case():
    flags = {1}
    return lambda: 1.0 + (2 in flags), lambda: (flags.clear(), flags.add(2))


def create_metaclass_case():
    metaclass = type("Metaclass", (type,), {"value": 1.0})
    cls = metaclass("Config", (), {})
    return lambda: cls.value, set_value(metaclass)


def create_enum_case():
    member = enum.Enum("Mode", "FAST").FAST
    member.gain = 1.0
    return lambda: member.gain, lambda: setattr(member, "gain", 2.0)


def create_new_variable_case():
    module = types.ModuleType("config")
    return lambda: getattr(module, "value", 1.0), set_value(module)


def create_computed_variable_case(source):
    module = types.ModuleType("config")
    module.value, module.name, module.module = 1.0, "value", module
    return eval(source, vars(module)), set_value(module)


STATE_CASES = {
    "computed module variable": lambda: create_computed_variable_case("lambda: getattr(module, name)"),
    "computed global": lambda: create_computed_variable_case("lambda: globals()[name]"),
    "metaclass attribute": create_metaclass_case,
    "new module variable": create_new_variable_case,
    "enum attribute": create_enum_case,
    "class attribute": lambda: create_inherited_attribute_case("base"),
    "subclass override": lambda: create_inherited_attribute_case("subclass"),
    "instance override": lambda: create_inherited_attribute_case("self"),
    "dict subclass attribute": lambda: create_attribute_case(AttributeDict()),
    "Parameter attribute": lambda: create_attribute_case(nn.Parameter(torch.ones(1))),
    "function attribute": lambda: create_attribute_case(lambda: None),
    "slot": lambda: create_attribute_case(SlotHolder(1.0)),
    "thread-local attribute": lambda: create_attribute_case(threading.local()),
    "Python module attribute": lambda: create_attribute_case(settings_module),
    "large array": lambda: create_item_case(np.ones(100_000), 99_999),
    "array.array": lambda: create_item_case(array.array("d", [1.0])),
    "deque": lambda: create_item_case(collections.deque([1.0])),
    "moved entry": create_moved_entry_case,
    "renamed key": create_renamed_key_case,
    "reordered entries": create_reordered_case,
    "config below a decorated function": create_decorated_case,
    "computed attribute name": create_computed_name_case,
    "weak reference": create_weak_reference_case,
    "context variable": create_context_variable_case,
    "cached object": lambda: create_cached_object_case(None),
    "object in a bounded cache": lambda: create_cached_object_case(2),
    "cleared cache": lambda: create_cleared_cache_case(None),
    "cleared bounded cache": lambda: create_cleared_cache_case(2),
    "replaced method": create_replaced_method_case,
    "default argument": create_default_argument_case,
    "set": create_set_case,
}


class GainModel(nn.Module):
    def __init__(self, read_gain):
        super().__init__()
        self.read_gain = read_gain

    def forward(self, x, t):
        return x * self.read_gain()


@pytest.mark.parametrize("name", STATE_CASES)
def test_change_to_reachable_state(device, name):
    read_gain, apply_change = STATE_CASES[name]()
    assert_change_is_seen(GainModel(read_gain), apply_change)


WRAPPERS = {
    "attribute": (Holder, lambda holder: holder.value),
    "slot": (SlotHolder, lambda holder: holder.value),
    "list": (lambda value: [value], lambda values: values[0]),
    "tuple": (lambda value: (value,), lambda values: values[0]),
    "dict": (lambda value: {(1, 2): value}, lambda values: values[1, 2]),
    "proxy": (lambda value: types.MappingProxyType({0: value}), lambda values: values[0]),
    "closure": (lambda value: lambda: value, lambda function: function()),
    "partial": (lambda value: functools.partial(max, value), lambda function: function.args[0]),
    "class": (lambda value: type("Config", (), {"values": [value]}), lambda cls: cls.values[0]),
    "module": (GainModel, lambda module: module.read_gain),
}


@given(st.lists(st.sampled_from(list(WRAPPERS)), max_size=10))
def test_change_below_any_nesting(mock_runtime, names):
    root = holder = Holder()
    for name in names:
        root = WRAPPERS[name][0](root)
    getters = [WRAPPERS[name][1] for name in reversed(names)]
    model = GainModel(lambda: functools.reduce(lambda value, getter: getter(value), getters, root).value)
    assert_change_is_seen(model, set_value(holder))


class GlobalModel(nn.Module):
    def forward(self, x, t):
        return x * sum(GAIN for _ in range(1))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_global_in_a_generator_expression(device, monkeypatch, is_compiled):
    model = (
        torch.compile(GlobalModel(), backend="eager", fullgraph=True, dynamic=False)
        if is_compiled
        else GlobalModel()
    )
    assert_change_is_seen(model, lambda: monkeypatch.setitem(globals(), "GAIN", 2.0))


def test_write_to_a_sparse_tensor(mock_runtime):
    matrix = torch.eye(2).to_sparse()
    assert_change_is_seen(lambda x, t: torch.sparse.mm(matrix, x), lambda: matrix.mul_(2))


def test_enum_argument(device):
    mode = enum.Enum("Mode", {"SLOW": 2, "FAST": 3})
    assert_calls_match_sample(
        lambda x, t, value: x * (value is mode.FAST),
        lambda value: {"steps": 2, "model_kwargs": {"value": mode(value)}},
        2,
    )


def test_environment_variable(device, monkeypatch):
    model = GainModel(lambda: float(os.getenv("FMKERNELS_TEST_GAIN", "1")))
    assert_change_is_seen(model, lambda: monkeypatch.setenv("FMKERNELS_TEST_GAIN", "2"))


def test_global_module_hook(device, request):
    def register_hook():
        handle = nn.modules.module.register_module_forward_hook(lambda module, inputs, output: -output)
        request.addfinalizer(handle.remove)

    assert_change_is_seen(GainModel(lambda: 1.0), register_hook)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.backends.cuda.matmul, "allow_fp16_accumulation"),
        (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
        (torch.backends.cudnn, "benchmark"),
    ],
    ids=["fp16 accumulation", "bf16 reduction", "cudnn benchmark"],
)
def test_kernel_setting_captures_again(device, request, owner, name):
    sampler, x = fm.GraphSampler(GlobalModel(), steps=2), torch.ones(2, 3)
    sampler(x)
    request.addfinalizer(functools.partial(setattr, owner, name, getattr(owner, name)))
    setattr(owner, name, not getattr(owner, name))
    sampler(x)
    assert sampler.graph_count == 2


def assert_calls_match_sample(model, create_options, graph_count, **sampler_options):
    sampler, x = fm.GraphSampler(model, **sampler_options), torch.ones(2, 3)
    for value in (2, 3, 2):
        assert_close(sampler(x, **create_options(value)), fm.sample(model, x, **create_options(value)))
    assert sampler.graph_count == graph_count


def test_ignored_names_do_not_hide_arguments(device):
    def model(x, t, weight, holder):
        return x * weight * holder.value

    for name, graph_count in [("steps", 2), ("weight", 1), ("value", 2)]:

        def create_options(value, name=name):
            values = {"steps": 2, "weight": 1, "value": 1, name: value}
            kwargs = {"weight": torch.full((), values["weight"]), "holder": Holder(values["value"])}
            return {"steps": values["steps"], "model_kwargs": kwargs}

        assert_calls_match_sample(model, create_options, graph_count, ignore_attributes=[name])


class DetachingHolder(Holder):
    def __getstate__(self):
        return {"value": self.value.detach()}


def attach_value(target, value):
    target.value = value
    return target


@pytest.mark.parametrize(
    "wrap",
    [
        DetachingHolder,
        SlotHolder,
        collections.namedtuple("Fields", "value"),
        lambda value: attach_value(AttributeDict(), value),
        lambda value: attach_value(torch.ones(1), value),
    ],
    ids=["getstate", "slots", "namedtuple", "dict subclass", "tensor"],
)
def test_tensor_attribute_of_an_argument_is_copied_in(device, wrap):
    def create_options(value):
        return {"steps": 2, "model_kwargs": {"holder": wrap(torch.full((3,), value))}}

    assert_calls_match_sample(lambda x, t, holder: x * holder.value, create_options, 1)


def test_argument_keeps_its_identity(device):
    first, second = Holder(), Holder()
    assert_calls_match_sample(
        lambda x, t, mode: x * (mode is first),
        lambda value: {"steps": 2, "model_kwargs": {"mode": first if value == 2 else second}},
        2,
    )


def test_arguments_that_are_views_of_one_buffer(device):
    def model(x, t, written, read):
        written += 1
        return x * read.sum()

    sampler, x = fm.GraphSampler(model, steps=2), torch.ones(2, 3)
    for start in (0, 0, 1, 4, 1):
        results = []
        for solve in (sampler, functools.partial(fm.sample, model, steps=2)):
            buffer = torch.arange(8.0)
            results.append(
                (solve(x, model_kwargs={"written": buffer[1:3], "read": buffer[start::2]}), buffer)
            )
        assert_close(*results)
    assert sampler.graph_count == 3


def test_written_argument_that_the_model_also_holds_raises(device):
    cache = torch.zeros(3)

    def model(x, t, written):
        written += 1
        return x * cache

    sampler, x = fm.GraphSampler(model, steps=2), torch.ones(2, 3)
    for _ in range(2):  # The second error comes from a graph that exists.
        with pytest.raises(RuntimeError, match="shares memory with a tensor of the model"):
            sampler(x, model_kwargs={"written": cache[:]})
        sampler(x, model_kwargs={"written": cache.clone()})


def test_object_that_cannot_be_inspected_raises_only_if_it_is_named(device, request):
    model, x = GainModel(lambda: 1.0), torch.ones(2, 3)
    model.database = sqlite3.connect(":memory:")
    request.addfinalizer(model.database.close)
    fm.GraphSampler(model, steps=2)(x)
    model.read_gain = lambda: model.database.execute("select 2").fetchone()[0]
    with pytest.raises(RuntimeError, match=r"cannot detect changes to model\.database"):
        fm.GraphSampler(model, steps=2)(x)
    assert_close(fm.GraphSampler(model, steps=2, ignore_attributes=["database"])(x), 4 * x)


def test_attribute_that_changes_before_each_call_warns(device):
    model, x = GainModel(lambda: 1.0), torch.ones(2, 3)
    sampler = fm.GraphSampler(model, steps=1)
    with pytest.warns(UserWarning, match=r"because model\.step changes"):
        for model.step in range(5):
            sampler(x)


def test_replaced_weights_are_freed(device):
    layer, x = nn.Linear(3, 3), torch.ones(2, 3)
    sampler, weight = fm.GraphSampler(lambda x, t: layer(x), steps=1), weakref.ref(layer.weight)
    sampler(x), sampler(x[:1])
    layer.weight = nn.Parameter(torch.ones(3, 3))
    sampler(x)
    assert weight() is None
