"""The filter's algebra against plain, slow calculations."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

from sktemporal_causal.estimators.vtd.filtering import chart_noise, run_filter, state_noise
from sktemporal_causal.nn.small_matrices import invert, times_matrix

seeds, sizes = st.integers(0, 2**20), st.integers(1, 4)


@given(seeds, sizes, sizes, sizes)
def test_the_filter_agrees_with_the_joint_normal_law(seed, steps, d, k):
    rng = np.random.default_rng(seed)

    def draw(*shape, scale=1.0):
        return torch.from_numpy(scale * rng.normal(size=(1, *shape)))

    weights = {
        "loadings": draw(d, k),
        "change": draw(k, k, scale=0.3),
        "shock": draw(k, k).tril(),
        "log_noise": draw(2, d, scale=0.3),
        "chart_paths": draw(0, d),
        "origin": draw(0, k),
        "drift": draw(0, k),
        "response": draw(1, k, k),
        "pull": draw(1, k),
        "choice_paths": draw(0, 1),
    }
    measured = rng.random((steps, d)) < 0.7
    measured[0, 0] = True
    unused = ("chart_inputs", "choice_inputs", "drift_inputs", "context")
    batch = dict.fromkeys(unused, draw(steps, 0)) | {
        "chart": draw(steps, d),
        "measured": torch.from_numpy(measured[None]),
        "treatment": draw(steps, 1, scale=0),
        "decided": torch.zeros(1, steps, dtype=torch.bool),
    }
    beliefs = run_filter(weights, batch, irregular=False)

    slope = np.eye(k) + weights["change"][0].numpy()
    spread = sum(
        np.kron(np.eye(steps, k=-i), np.linalg.matrix_power(slope, i)) for i in range(steps)
    )
    shocks = np.kron(np.eye(steps), state_noise(weights)[0])
    shocks[:k, :k] = np.eye(k)
    states, seen = spread @ shocks @ spread.T, measured.ravel()
    read = np.kron(np.eye(steps), weights["loadings"][0])[seen]
    noise = chart_noise(weights)[0].numpy()[np.minimum(np.arange(steps), 1)].ravel()[seen]
    charts, x = read @ states @ read.T + np.diag(noise), batch["chart"].numpy().ravel()[seen]
    assert_allclose(beliefs.log_likelihood, multivariate_normal(cov=charts).logpdf(x), rtol=1e-6)
    smoothed = states @ read.T @ np.linalg.solve(charts, x)
    assert_allclose(beliefs.smoothed().ravel(), smoothed, atol=1e-6)


@given(seeds, sizes)
def test_small_inverses_and_their_gradients(seed, k):
    root = torch.from_numpy(np.random.default_rng(seed).normal(size=(k, k, 3))).requires_grad_()
    matrix = times_matrix(root, root.transpose(0, 1)) + torch.eye(k)[..., None]
    plain = root.permute(2, 0, 1) @ root.permute(2, 1, 0) + torch.eye(k)
    inverse, log_det = invert(matrix)
    ours = (inverse**2).sum() + log_det.sum()
    theirs = (plain.inverse() ** 2).sum() + plain.logdet().sum()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(value, root) for value in (ours, theirs)))
