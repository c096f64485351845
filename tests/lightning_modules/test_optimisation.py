import pytest
import torch

from compvqa.config import load_experiment
from compvqa.lightning_modules.optimisation import build_optimiser, learning_rate

PUBLISHED = load_experiment("gqa_lxmert").config.optimiser


@pytest.mark.parametrize("fused", [False, True])
def test_lxmerts_adam_has_no_bias_correction(fused):
    torch.manual_seed(0)
    parameter = torch.nn.Parameter(torch.randn(50, dtype=torch.float64))
    optimiser = build_optimiser(PUBLISHED.model_copy(update={"lr": 0.1}), [{"params": [parameter]}], fused)
    expected, m, v = parameter.detach().clone(), 0, 0
    for _ in range(10):
        gradient = parameter.grad = 1e-4 * torch.randn_like(parameter)
        optimiser.step()
        m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
        expected -= 0.1 * (m / (v.sqrt() + 1e-6) + 0.01 * expected)
    torch.testing.assert_close(parameter.detach(), expected)


def test_lxmerts_rate_rises_for_a_tenth_and_falls_to_zero():
    rates = [learning_rate(PUBLISHED, step, total_steps=100, epoch_steps=25) for step in (0, 5, 10, 55, 100)]
    assert rates == pytest.approx([0, 0.5e-5, 1e-5, 0.5e-5, 0])
