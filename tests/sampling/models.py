"""Models for the sampling tests, some with flows that are known in closed form."""

import math

import torch

import fmkernels as fm

FIXED_STEP_METHODS = ["euler", "midpoint", "heun", "heun3", "rk4", "ab2", "dpmpp_2m", "unipc"]
METHODS = [*FIXED_STEP_METHODS, "dopri5"]
LINEAR = fm.LinearPath()
REVERSED = LINEAR.reversed()


def align_time(t, x):
    return t.view(-1, *[1] * (x.ndim - 1))


def sine_model(x, t):
    """Nonlinear in x and t, and computed in x's precision or better."""
    return (torch.sin(2 * x + 3 * align_time(t, x)) - 0.5 * x).to(x.dtype)


def cosine_model(x, t):
    return (torch.cos(x - align_time(t, x)) + 0.3).to(x.dtype)


class MixtureModel:
    """A uniform mixture of normals as the data, and the exact model for it along a path."""

    def __init__(self, centers, std, path=LINEAR, prediction="velocity"):
        self.centers = torch.tensor(centers, dtype=torch.float64)
        self.std, self.path, self.prediction = std, path, prediction

    def __call__(self, x, t):
        alpha, beta, d_alpha, d_beta = self.path.schedule(t[0].item())
        variance = (alpha * self.std) ** 2 + beta**2
        offsets = x.double()[:, None] - alpha * self.centers
        weights = (-offsets.square().sum(2) / (2 * variance)).softmax(1)
        score = -(weights[..., None] * offsets).sum(1) / variance
        data, noise = weights @ self.centers - alpha * self.std**2 * score, -beta * score
        outputs = {"velocity": d_alpha * data + d_beta * noise, "data": data, "noise": noise, "score": score}
        return outputs[self.prediction].to(x.dtype)

    def log_prob(self, x):
        squared_distances = (x.double()[:, None] - self.centers).square().sum(2) / self.std**2
        scale = math.log(len(self.centers)) + x.shape[1] * math.log(self.std * math.sqrt(2 * math.pi))
        return (-0.5 * squared_distances).logsumexp(1) - scale

    def transport(self, x, start, end):
        """The exact flow, for a single center."""
        (a, b, _, _), (a_end, b_end, _, _) = self.path.schedule(start), self.path.schedule(end)
        scale = math.hypot(a_end * self.std, b_end) / math.hypot(a * self.std, b)
        return a_end * self.centers + scale * (x - a * self.centers)


class RecordingModel:
    """Keeps references to its inputs, as a feature cache does, and copies of them."""

    def __init__(self, model):
        self.model, self.inputs, self.copies, self.times = model, [], [], []

    def __call__(self, x, t):
        self.inputs += [x, t]
        self.copies += [x.clone(), t.clone()]
        self.times.append(t[0].item())
        return self.model(x, t)
