import torch
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from examples import discrete_digits


def test_masked_flow_generates_the_requested_digits(tmp_path):
    digits, model = load_digits(), discrete_digits.TokenDenoiser(width=64, depth=1)
    tokens, labels = torch.tensor(digits.data).long(), torch.tensor(digits.target)
    discrete_digits.train_model(model, tokens, labels, steps=150, batch_size=32)
    requested_labels = torch.arange(10).repeat_interleave(12)
    trajectory = discrete_digits.generate_trajectory(model, requested_labels, steps=8)
    assert SVC().fit(tokens, labels).score(trajectory[-1], requested_labels) > 0.7
    discrete_digits.save_grid(trajectory, tmp_path / "digits.png")
    assert (tmp_path / "digits.png").read_bytes().startswith(b"\x89PNG")
