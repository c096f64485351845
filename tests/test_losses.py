import math
import subprocess
import sys

import pytest
import torch

from compvqa import losses


def test_it_imports_only_torch():
    script = "import sys, compvqa.losses; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"lightning", "pydantic", "transformers", "pyarrow"} & set(modules)
    assert {name.split(".")[1] for name in modules if name.startswith("compvqa.")} == {"losses"}


def test_a_reconstruction_follows_equations_2_and_4():
    states, supports = torch.tensor([[[1.0, 0], [9, 9]]]), torch.tensor([[[[2.0, 0], [7, 7]], [[0, 3], [0, 4]]]])
    mixed = losses.reconstruct(states, torch.tensor([[True, False]]), supports, torch.tensor([[[1, 0], [1, 1]]]).bool())
    first = math.e / (math.e + 1)  # the cosines are 1 and 0
    torch.testing.assert_close(mixed.weights, torch.tensor([[first, 1 - first]]))
    torch.testing.assert_close(mixed.states, torch.tensor([[[2 * first, 3 * (1 - first)], [0, 4 * (1 - first)]]]))
    assert mixed.mask.all()
    with pytest.raises(ValueError, match=r"need supports \[B, K, L, d\]"):
        losses.reconstruct(states, mixed.mask, supports[0], mixed.mask)


def test_the_losses_have_their_values_by_hand():
    one, zero = torch.ones(1), torch.zeros(1)
    assert losses.contrastive_loss([one, one], [zero, zero]).item() == pytest.approx(math.log(1 + 1 / math.e))
    assert losses.sups_loss(2 * one, 4 * one, one, lambda_c=3).item() == 6
    target, references = torch.tensor([[2.0, 0, 0, 0]]), torch.eye(4).view(1, 2, 2, 4)
    mask = torch.tensor([[[True, True], [True, False]]])
    assert losses.grounding_loss(target, references, mask, zero.long()).item() == pytest.approx(
        math.log(1 + 2 / math.e)
    )
    assert losses.skill_loss(target, references[:, 0]).item() == pytest.approx(math.log(1 + math.exp(-2)))
