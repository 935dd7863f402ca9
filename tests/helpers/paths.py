"""One path of each kind, for tests to parametrize over."""

import torch

import fmkernels as fm

PREDICTIONS = ["velocity", "data", "noise", "score"]


def quadratic_alpha(t):
    return t * t


def decaying_beta(t):
    return (1 - t) * torch.exp(-t)


def nonlinear_curve(t, noise, data):
    return (1 - t) * noise + t * data + t * (1 - t) * torch.sin(noise * data)


def curve_with_z(t, noise, data, z):
    return (1 - t) * noise + t * data + torch.sin(torch.pi * t) * z


AFFINE_PATHS = {
    "linear": fm.LinearPath(),
    "sigma_min": fm.LinearPath(0.1),
    "cosine": fm.CosinePath(),
    "cubic": fm.PolynomialPath(3),
    "root": fm.PolynomialPath(0.5),
    "vp": fm.VPPath(),
    "linear_vp": fm.LinearVPPath(),
    "affine": fm.AffinePath(quadratic_alpha, decaying_beta),
}
ALL_PATHS = {
    **AFFINE_PATHS,
    "bridge": fm.BridgePath(0.5),
    "blurred": fm.LinearPath().blurred(0.1),
    "blurred_cosine": fm.CosinePath().blurred(0.1),
    "curve": fm.CurvePath(nonlinear_curve),
    "curve_with_z": fm.CurvePath(curve_with_z),
}


def make_z(path, like):
    return fm.lazy_noise(like, seed=7) if path.needs_z else None
