"""Every function that calls a model, against every way in which a real model behaves or is wrapped.

Each pair gives the result of the plain network, or one of the errors in `EXPECTED_ERRORS`. The functions are
in tests/helpers/model_callers.py. tests/helpers/distributed_checks.py runs them under DDP and FSDP2.
"""

import contextlib
import functools
import inspect
import itertools
import re
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from scripts.generate_api_page import list_public_methods, list_public_objects
from tests.helpers.model_callers import (
    FUNCTIONS,
    HIDDEN_WIDTH,
    LOSSES,
    Network,
    evaluate_function,
    make_inputs,
)


def write_x(network):
    def model(x, *times, **kwargs):
        output = network(x.clone(), *times, **kwargs)
        x.detach().fill_(1)
        return output

    return model


def write_times(network):
    return lambda x, *times, **kwargs: network(x, *[t.mul_(1024) / 1024 for t in times], **kwargs)


def reuse_output_buffer(network):
    """Like a model that replays a CUDA graph, it overwrites its last output without autograd noticing."""
    outputs = []

    def model(*arguments, **kwargs):
        output = network(*arguments, **kwargs).clone()
        if outputs:
            outputs.pop().fill_(torch.nan)
        if not torch._C._are_functorch_transforms_active():
            outputs.append(output.data)
        return output

    return model


def wrap_output(wrap, network):
    return lambda *arguments, **kwargs: wrap(network(*arguments, **kwargs))


def compile_network(network):
    torch.compiler.reset()  # The cases together would exceed the recompilation limit.
    return torch.compile(network, backend="aot_eager", dynamic=False)


def run_under_autocast(network):
    return torch.autocast("cpu", torch.bfloat16)(network)


class Setup:
    """How the network is built, wrapped and called, for the actual result and for the expected one."""

    def __init__(self, wrap=None, *, run_block=None, context=contextlib.nullcontext, expected=None):
        self.wrap, self.run_block, self.context, self.expected = wrap, run_block, context, expected

    def evaluate(self, name, inputs):
        network = Network(self.run_block) if self.run_block else Network()
        model = self.wrap(network) if self.wrap else network
        with self.context():
            return evaluate_function(name, model, network, inputs)


SETUPS = {
    "writes x": Setup(write_x),
    "writes its times": Setup(write_times),
    "reuses its output buffer": Setup(reuse_output_buffer),
    "returns a tuple": Setup(functools.partial(wrap_output, lambda x: (x,))),
    "returns an object": Setup(functools.partial(wrap_output, lambda x: SimpleNamespace(sample=x))),
    "compiled": Setup(compile_network),
    "checkpointed": Setup(run_block=functools.partial(checkpoint, use_reentrant=False)),
    "checkpointed reentrantly": Setup(run_block=functools.partial(checkpoint, use_reentrant=True)),
    "autocast": Setup(
        context=lambda: torch.autocast("cpu", torch.bfloat16), expected=Setup(run_under_autocast)
    ),
    "inference_mode": Setup(context=torch.inference_mode, expected=Setup(context=torch.no_grad)),
}

# (a regular expression for the function, the set-up): the start of an error message that names the cause.
EXPECTED_ERRORS = {
    (
        r"(ODESolver\.|FlowMatching\.)?sample.*|GraphSampler",
        "writes x",
    ): "x was modified in place by the model",
    (r".*likelihood|divergence", "checkpointed reentrantly"): "When use_reentrant=True",
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(("setup_name", "name"), [*itertools.product(SETUPS, FUNCTIONS)])
def test_result_equals_that_of_the_plain_network(setup_name, name):
    if name == "MixtureDiscreteEulerSolver.sample" and setup_name.startswith("returns"):
        pytest.skip("the case itself takes the softmax of the output")
    setup, inputs = SETUPS[setup_name], make_inputs()
    messages = [
        x for key, x in EXPECTED_ERRORS.items() if re.fullmatch(key[0], name) and key[1] == setup_name
    ]
    if messages:
        with pytest.raises((ValueError, RuntimeError), match=messages[0]):
            setup.evaluate(name, inputs)
    else:
        assert_close(setup.evaluate(name, inputs), (setup.expected or Setup()).evaluate(name, make_inputs()))
    assert_close(
        vars(inputs) | {"generator": None}, vars(make_inputs()) | {"generator": None}, rtol=0, atol=0
    )


# The calls of guidance draw their own masks, or the target would be correlated with the prediction.
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "MeanFlow.compute_loss, guided"])
def test_model_that_draws_random_numbers(name):
    """The calls of a loss share one dropout mask, and each call of a solver draws its own."""
    masks = []

    def drop_features(block, hidden):
        masks.append(torch.rand(HIDDEN_WIDTH))
        return block(hidden) * masks[-1]

    actual = Setup(run_block=drop_features).evaluate(name, make_inputs())
    recorded = itertools.repeat(masks[0]) if name in LOSSES else iter(masks)
    replay = Setup(run_block=lambda block, hidden: block(hidden) * next(recorded))
    if name != "MixtureDiscreteEulerSolver.sample":  # It shares torch's generator with the model.
        assert_close(actual, replay.evaluate(name, make_inputs()))
    assert len({mask[0].item() for mask in masks}) == (1 if name in LOSSES else len(masks))


def test_each_public_function_that_takes_a_model_is_listed():
    functions = dict(list_public_objects())
    for name, public in list_public_objects():
        functions |= {f"{name}.{method_name}": method for method_name, method in list_public_methods(public)}
    names = {
        name for name, x in functions.items() if {"model", "head"} & set(inspect.signature(x).parameters)
    }
    assert names - {name.partition(",")[0] for name in FUNCTIONS} == set()
