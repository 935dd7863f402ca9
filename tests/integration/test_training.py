"""End-to-end training of the digits example."""

import contextlib

import torch

import fmkernels as fm
from examples import digits


def train_denoiser(ops, steps, width):
    """Returns a model trained from a fixed seed, and its loss at each step."""
    torch.manual_seed(0)
    images, labels = digits.load_images(torch.get_default_device())
    model = digits.Denoiser(width, depth=2)
    return model, steps and digits.train_model(model, images, labels, steps, ops, batch_size=64)


@torch.no_grad()
def evaluate_loss(model):
    """Returns the loss on the whole data set with fixed noise and times, so it has no minibatch noise."""
    torch.manual_seed(1)
    images, labels = digits.load_images(torch.get_default_device())
    noise, t = torch.randn_like(images), torch.rand(len(images))
    return (model(torch.lerp(noise, images, t[:, None, None]), t, labels) - (images - noise)).square().mean()


def test_training_follows_the_reference_loss_curve(backend):
    is_interpreted = backend == "triton" and not torch.cuda.is_available()
    steps = 16 if is_interpreted else 60
    model, losses = train_denoiser(fm, steps, 32)
    torch.testing.assert_close(losses, train_denoiser(fm.reference, steps, 32)[1], rtol=1e-4, atol=0)
    assert evaluate_loss(model) < 0.9 * evaluate_loss(train_denoiser(fm, 0, 32)[0])


def test_short_run_samples_as_the_reference_does(backend):
    """With `--emulate`, this runs the example through the compiled kernels."""
    samples = []
    for name in (backend, "reference"):
        with contextlib.nullcontext() if name == backend else fm.use_backend(name):
            samples.append(digits.generate_images(train_denoiser(fm, 3, 32)[0], torch.arange(10), steps=4))
    torch.testing.assert_close(*samples, rtol=0, atol=1e-3)


def test_guided_samples_show_the_requested_digit(fast_backend):
    model, _ = train_denoiser(fm, 600, 128)
    requested_labels = torch.arange(10).repeat(20)
    samples = digits.generate_images(model, requested_labels, steps=20)
    assert digits.compute_accuracy(samples, requested_labels, *digits.load_images()) >= 0.9
