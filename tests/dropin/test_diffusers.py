"""The diffusers schedulers, step by step against the installed ones."""

import copy
import inspect
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

diffusers = pytest.importorskip("diffusers")
dropin = pytest.importorskip("fmkernels.dropin.diffusers")

EULER, UNIPC = "FlowMatchEulerDiscreteScheduler", "UniPCMultistepScheduler"
FLOW_CONFIG = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
SIGMAS = np.array([0.95, 0.8, 0.7, 0.4, 0.35, 0.1])
requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")


def make_schedulers(name, config=(), **grid):
    baseline = getattr(diffusers, name)(**(FLOW_CONFIG if name == UNIPC else {}) | dict(config))
    schedulers = getattr(dropin, name).from_config(baseline.config), baseline
    for scheduler in schedulers:
        scheduler.set_timesteps(**grid or {"num_inference_steps": 7})
    return schedulers


def model(x, t):
    return (torch.sin(2 * x.float() + t / 300) - 0.5 * x).to(x.dtype)


def denoise(scheduler, x, model=model, begin=0, edit=lambda x: x, **options):
    states = []
    for t in scheduler.timesteps[begin:]:
        states.append(x := scheduler.step(model(x, t), t, x, **options).prev_sample)
        x = edit(x)
    return torch.stack(states)


@pytest.mark.parametrize("name", [EULER, UNIPC])
def test_signatures_match_diffusers(name):
    for method, function in inspect.getmembers(getattr(diffusers, name), inspect.isfunction):
        actual, expected = (
            inspect.signature(f).parameters for f in (getattr(getattr(dropin, name), method), function)
        )
        assert [(x.name, x.default) for x in actual.values()] == [
            (x.name, x.default) for x in expected.values()
        ]


@pytest.mark.parametrize(
    ("name", "config", "grid"),
    [
        (EULER, {}, {}),
        (EULER, {"shift": 3.0}, {}),
        (EULER, {"shift": 3.0}, {"sigmas": SIGMAS}),
        (EULER, {}, {"sigmas": SIGMAS, "timesteps": [900.0, 800, 700, 600, 500, 400]}),
        (EULER, {"use_dynamic_shifting": True}, {"num_inference_steps": 5, "mu": 0.8}),
        (EULER, {"use_dynamic_shifting": True, "time_shift_type": "linear"}, {"sigmas": SIGMAS, "mu": 2.0}),
        (EULER, {"shift_terminal": 0.1}, {}),
        (EULER, {"invert_sigmas": True}, {}),
        (EULER, {"stochastic_sampling": True}, {}),
        *((EULER, {f"use_{kind}_sigmas": True}, {}) for kind in ("karras", "exponential", "beta")),
        (UNIPC, {}, {}),
        (UNIPC, {}, {"num_inference_steps": 1}),
        (UNIPC, {"flow_shift": 5.0}, {"num_inference_steps": 30}),
        (UNIPC, {"flow_shift": 3.0}, {"sigmas": SIGMAS}),
        (UNIPC, {"use_dynamic_shifting": True, "shift_terminal": 0.1}, {"num_inference_steps": 5, "mu": 0.8}),
        *((UNIPC, {"solver_order": order}, {"sigmas": SIGMAS}) for order in (1, 3, 4)),
        (UNIPC, {"solver_type": "bh1"}, {"sigmas": SIGMAS}),
        (UNIPC, {"disable_corrector": [0, 3]}, {}),
        (UNIPC, {"final_sigmas_type": "sigma_min"}, {}),
        (UNIPC, {"use_karras_sigmas": True, "sigma_min": 0.01, "sigma_max": 200.0}, {}),
        *((UNIPC, {"prediction_type": kind}, {"sigmas": SIGMAS}) for kind in ("sample", "epsilon")),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_each_state_matches_diffusers(name, config, grid):
    x, results = torch.randn(2, 3, 4), []
    for scheduler in make_schedulers(name, config, **grid):
        torch.manual_seed(1)
        results.append((scheduler.timesteps, denoise(scheduler, x)))
    finite = results[1][1].isfinite()  # diffusers' bh1 ends in NaN at a sigma of 0.
    assert results[0][1].isfinite().all() and finite[0].all()
    assert_close(*((times, states[finite]) for times, states in results), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", [EULER, UNIPC])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("output_dtype", [None, torch.float32, torch.bfloat16], ids=str)
def test_dtypes_match_diffusers(name, dtype, output_dtype):
    x = torch.randn(2, 3).to(dtype)
    results = (
        denoise(s, x, lambda x, t: model(x, t).to(output_dtype or dtype)) for s in make_schedulers(name)
    )
    assert_close(*results, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("stochastic", [False, True])
def test_per_token_times(stochastic):
    x, results = torch.randn(2, 5, 3), []
    for scheduler in make_schedulers(EULER, {"stochastic_sampling": stochastic}):
        state, generator, max_timesteps = (
            x,
            torch.Generator().manual_seed(0),
            torch.linspace(0, 1000, 10).view(2, 5),
        )
        for t in scheduler.timesteps:
            options = {"per_token_timesteps": torch.minimum(t, max_timesteps), "generator": generator}
            (state,) = scheduler.step(model(state, t), t, state, return_dict=False, **options)
        results.append(state)
    assert_close(*results)


@pytest.mark.parametrize(("name", "method"), [(EULER, "scale_noise"), (UNIPC, "add_noise")])
def test_image_to_image(name, method):
    (image, noise), results = torch.randn(2, 2, 3, 4), []
    for scheduler in make_schedulers(name):

        def add_noise(indices, scheduler=scheduler):
            t = scheduler.timesteps[indices]
            return getattr(scheduler, method)(image, *((t, noise) if name == EULER else (noise, t)))

        per_sample = add_noise([1, 4])
        scheduler.set_begin_index(3)
        start = add_noise([3, 3])
        first = scheduler.step(model(start, 0), scheduler.timesteps[3], start).prev_sample
        results.append((per_sample, start, add_noise([4]), denoise(scheduler, first, begin=4)))
    assert_close(*results)


@pytest.mark.parametrize("name", [EULER, UNIPC])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_bf16_latents_do_not_drift(backend, name, mode):
    scheduler, _ = make_schedulers(name, num_inference_steps=50)
    with mode():
        x = torch.full((1, 2), 4.0, dtype=torch.bfloat16)
        assert denoise(scheduler, x, lambda x, t: -torch.ones_like(x), edit=torch.clone)[-1].tolist() == [
            [5, 5]
        ]


@pytest.mark.parametrize("name", [EULER, UNIPC])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x * 0.7,
        lambda x: x.mul_(0.7),
        lambda x: [x[0].zero_(), x][1],
        lambda x: [x.data.zero_(), x][1],
    ],
)
def test_pipeline_may_edit_or_replace_latents(name, mode, edit):
    x, (scheduler, baseline) = torch.randn(2, 3).bfloat16(), make_schedulers(name)
    with mode():
        actual, expected = denoise(scheduler, x, edit=edit), denoise(baseline, x.float(), edit=edit)
    assert_close(actual.float(), expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("name", [EULER, UNIPC])
def test_gradients_and_deepcopy_between_steps(name):
    x = torch.randn(2, 3, requires_grad=True)
    assert_close(
        *(torch.autograd.grad(denoise(s, x)[-1].sum(), x) for s in make_schedulers(name)),
        rtol=1e-4,
        atol=1e-4,
    )
    scheduler, _ = make_schedulers(name)
    x = scheduler.step(x.detach().bfloat16(), scheduler.timesteps[0], x.detach().bfloat16()).prev_sample
    assert_close(denoise(*copy.deepcopy((scheduler, x)), begin=1), denoise(scheduler, x, begin=1))


def slice_history(scheduler, x):
    """ChronoEdit drops the inner frames in this way."""
    scheduler.model_outputs = [None if m is None else m[:, [0, -1]] for m in scheduler.model_outputs]
    scheduler.last_sample = scheduler.last_sample[:, [0, -1]]
    return x[:, [0, -1]]


def scale_history(scheduler, x):
    scheduler.model_outputs[-1].mul_(0.5)
    scheduler.last_sample.add_(1)
    return x


def reset_history(scheduler, x):
    scheduler.model_outputs = [None] * len(scheduler.model_outputs)
    scheduler.last_sample, scheduler.lower_order_nums = None, 0
    return x


def repeat_step(scheduler, x):
    scheduler._step_index -= 1
    return x


def edit_last_sigma(scheduler, x):
    """Cosmos 2 ends at its last nonzero sigma in a similar way."""
    scheduler.sigmas[-1] = 0.5 * scheduler.sigmas[-2]
    return x


def replace_sigmas(scheduler, x):
    scheduler.sigmas = 0.9 * scheduler.sigmas
    return x


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", id="gpu", marks=requires_gpu)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("name", "config", "edit"),
    [
        *(
            (name, {}, edit)
            for name in (EULER, UNIPC)
            for edit in (repeat_step, edit_last_sigma, replace_sigmas)
        ),
        *(
            (UNIPC, {"solver_order": n}, edit)
            for n in (2, 3)
            for edit in (slice_history, scale_history, reset_history)
        ),
    ],
)
def test_pipeline_may_edit_the_scheduler_between_steps(device, mode, name, config, edit):
    initial, results = torch.randn(2, 4, 3, device=device), []
    with mode():
        for scheduler in make_schedulers(name, config, sigmas=SIGMAS, device=device):
            x = initial.clone()
            for index, t in enumerate(scheduler.timesteps):
                x = edit(scheduler, x) if index == 4 else x
                x = scheduler.step(model(x, t), t, x).prev_sample
            results.append(x)
    assert_close(*results, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("read_steps", [range(6), [3]], ids=["every step", "one step"])
def test_unipc_history_matches_diffusers_and_is_never_overwritten(order, read_steps):
    initial, results = torch.randn(2, 3), []
    for scheduler in make_schedulers(UNIPC, {"solver_order": order}, sigmas=SIGMAS):
        x, history = initial, []
        for index, t in enumerate(scheduler.timesteps):
            x = scheduler.step(model(x, t), t, x).prev_sample
            if index not in read_steps:
                continue
            lists = list(scheduler.model_outputs), list(scheduler.timestep_list)
            history.append((*lists, scheduler.last_sample, scheduler.this_order, scheduler.lower_order_nums))
        results.append(history)
    assert_close(*results, rtol=1e-4, atol=2e-5)


def test_unipc_rejects_a_history_of_another_shape():
    scheduler, x = make_schedulers(UNIPC)[0], torch.randn(2, 4)
    scheduler.step(x, scheduler.timesteps[0], x)
    with pytest.raises(ValueError, match=r"(last_sample|model_outputs).* has shape"):
        scheduler.step(x[:, :2], scheduler.timesteps[1], x[:, :2])


@requires_gpu
@pytest.mark.parametrize("name", [EULER, UNIPC])
def test_gpu_step_does_not_synchronize(name):
    x = torch.randn(2, 3, device="cuda")
    for sync_debug_mode in ("default", "error"):  # The first solve compiles the kernels.
        scheduler, baseline = make_schedulers(name, num_inference_steps=5, device="cuda")
        scheduler.set_begin_index(0)
        torch.cuda.set_sync_debug_mode(sync_debug_mode)
        try:
            actual = denoise(scheduler, x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_close(actual, denoise(baseline, x), rtol=1e-4, atol=1e-4)


def test_default_sigmas_match_diffusers():
    scheduler, baseline = make_schedulers(EULER, {"shift": 3.0}, num_inference_steps=28)
    assert torch.equal(scheduler.sigmas, baseline.sigmas)
    assert scheduler.sigmas[-2].item() == pytest.approx(0.0089, abs=5e-5)


@pytest.mark.parametrize("convert", [lambda t: t, int])
def test_equal_timesteps_skip_no_step(convert):
    scheduler, baseline = make_schedulers(UNIPC, {"flow_shift": 12.0}, num_inference_steps=100)
    assert scheduler.timesteps[0] == scheduler.timesteps[1]
    x = initial = torch.randn(2, 3)
    for t in scheduler.timesteps:
        x = scheduler.step(model(x, t), convert(t), x).prev_sample
    baseline.set_begin_index(0)
    assert_close(x, denoise(baseline, initial)[-1], rtol=1e-4, atol=1e-4)
    assert scheduler.step_index == 100 and scheduler.index_for_timestep(scheduler.timesteps[1]) == 1


@pytest.mark.parametrize("name", [EULER, UNIPC])
@pytest.mark.parametrize(
    "config", [{}, {"use_dynamic_shifting": True}, {"shift": 1.7, "flow_shift": 1.7}], ids=str
)
def test_one_step_with_terminal_shift_is_one_full_step(name, config):
    scheduler = getattr(dropin, name).from_config({**FLOW_CONFIG, **config, "shift_terminal": 0.1})
    scheduler.set_timesteps(1, mu=0.8)
    assert_close(denoise(scheduler, torch.ones(1, 2), lambda x, t: -4 * x), torch.full((1, 1, 2), 5.0))


@pytest.mark.parametrize("container", [list, tuple])
def test_unipc_accepts_sequence_of_sigmas(container):
    scheduler, baseline = make_schedulers(UNIPC, {"flow_shift": 3.0}, sigmas=SIGMAS)
    scheduler.set_timesteps(sigmas=container(SIGMAS.tolist()))
    assert torch.equal(scheduler.sigmas, baseline.sigmas)


@pytest.mark.parametrize("name", [EULER, UNIPC])
@pytest.mark.parametrize("saved_format", ["format_1", "format_2"])
def test_config_saved_by_a_release_loads(saved_format, name):
    directory = Path(__file__).parent / "saved_schedulers" / saved_format / name
    saved = json.loads((directory / "scheduler_config.json").read_text())
    scheduler = getattr(dropin, name).from_pretrained(directory)
    assert all(scheduler.config[key] == value for key, value in saved.items() if not key.startswith("_"))
    baseline, x = getattr(diffusers, name).from_pretrained(directory), torch.randn(2, 3)
    scheduler.set_timesteps(5)
    baseline.set_timesteps(5)
    assert_close(denoise(scheduler, x), denoise(baseline, x))


@pytest.mark.parametrize("name", [EULER, UNIPC])
def test_pickle_preserves_class_and_state(name):
    scheduler, x = make_schedulers(name)[0], torch.randn(2, 3).bfloat16()
    x = scheduler.step(x, scheduler.timesteps[0], x).prev_sample
    restored = pickle.loads(pickle.dumps(scheduler))
    assert type(restored) is type(scheduler)
    assert torch.equal(denoise(restored, x, begin=1), denoise(scheduler, x, begin=1))


@pytest.mark.parametrize("name", [EULER, UNIPC])
def test_step_compiles_with_dynamic_shapes(name):
    (scheduler, baseline), x = make_schedulers(name, num_inference_steps=3), torch.randn(2, 3)
    torch.compiler.reset()
    scheduler.set_begin_index(0)
    scheduler.step = torch.compile(scheduler.step, dynamic=True, backend="eager")
    assert_close(denoise(scheduler, x), denoise(baseline, x))


@pytest.mark.parametrize(
    ("name", "config"), [(EULER, {"shift": 2.0}), (UNIPC, FLOW_CONFIG | {"flow_shift": 4.0})]
)
def test_saved_config_loads_in_either_class(tmp_path, name, config):
    for index, (saver, loader) in enumerate([(dropin, dropin), (dropin, diffusers), (diffusers, dropin)]):
        getattr(saver, name)(**config).save_pretrained(tmp_path / str(index))
        loaded = getattr(loader, name).from_pretrained(tmp_path / str(index))
        assert type(loaded) is getattr(loader, name)
        assert {key: loaded.config[key] for key in config} == config


@pytest.mark.parametrize(
    "option",
    [
        {"use_flow_sigmas": False},
        {"predict_x0": False},
        {"thresholding": True},
        {"use_beta_sigmas": True},
        {"prediction_type": "v_prediction"},
    ],
    ids=str,
)
def test_unsupported_option_is_named_in_error(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        make_schedulers(UNIPC, option)


@pytest.mark.parametrize("name", [EULER, UNIPC])
def test_rejected_step_leaves_state_unchanged(name):
    x, (scheduler, baseline) = torch.randn(2, 3), make_schedulers(name)
    with pytest.raises(ValueError, match="model_output has shape"):
        scheduler.step(x[:1], scheduler.timesteps[0], x)
    if name == EULER:
        with pytest.raises(ValueError, match="s_churn"):
            scheduler.step(x, scheduler.timesteps[0], x, s_churn=1.0)
    assert_close(denoise(scheduler, x), denoise(baseline, x))
    with pytest.raises(IndexError, match="set_timesteps"):
        scheduler.step(x, scheduler.timesteps[-1], x)
