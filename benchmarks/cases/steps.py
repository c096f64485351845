"""Full-size training steps, with clipping and the optimiser, on random weights and inputs of the real lengths.

On a GPU, ours runs in bfloat16 and the baseline in float32.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.nn import functional as F

from cases.plain_base import plain_base_loss
from cases.plain_lxmert import plain_lxmert_loss, plain_sups_loss
from cases.timing import Results, interleaved, result
from compvqa.callbacks import Sups, SupsSettings
from compvqa.callbacks.concept_grounding import GroundingBatch
from compvqa.callbacks.masked_words import MaskedBatch
from compvqa.callbacks.sups_draws import Pool
from compvqa.config import load_experiment
from compvqa.datamodules import Batch, Regions, Targets, Tokens
from compvqa.datamodules.batches import Samples
from compvqa.datamodules.tokeniser import word_level_definition
from compvqa.lightning_modules import Blueprint, VqaModule
from compvqa.lightning_modules.optimisation import build_optimiser

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
ROWS, ROUNDS, WARM_UP = (32, 20, 5) if ON_GPU else (16, 1, 0)
WIDTH, SUPPORTS, WORDS = 2048, 10, 15_000
GQA, VQA = (11.8, 3.5, 5, 20), (6.2, 1.9, 3, 14)  # tokens per question: mean, deviation, least, most
GQA_RECIPE_QUESTIONS = 4 * 943_000


def tokens(rows: int, lengths: tuple[float, float, int, int]) -> Tokens:
    counts = (lengths[0] + lengths[1] * torch.randn(rows)).round().clamp(*lengths[2:])
    mask = torch.arange(int(counts.max())) < counts[:, None]
    return Tokens(torch.randint(3, WORDS, mask.shape) * mask, mask, mask[..., None] * torch.tensor([0, 1]))


def regions(rows: int, adaptive: bool) -> Regions:
    """36 each, or 10 to 100 with a mean of about 36."""
    counts = (32 * (0.5 * torch.randn(rows)).exp()).round().clamp(10, 100) if adaptive else torch.full((rows,), 36)
    mask = torch.arange(int(counts.max())) < counts[:, None]
    return Regions(torch.rand(*mask.shape, WIDTH) * mask[..., None], torch.rand(*mask.shape, 4), mask)


def samples(rows: int, answers: int, lengths: Any) -> Samples:
    targets = Targets(F.one_hot(torch.randint(answers, (rows,)), answers).float())
    return Samples(torch.arange(rows), tokens(rows, lengths), regions(rows, lengths is VQA), targets)


def batch_of(own: Samples | None, **drawn: Any) -> Batch:
    return move_data_to_device(Batch(0, 0, 0, True, own, drawn), DEVICE)


def pools(distinct: int) -> dict[str, Pool]:
    """Each row's ten supports are `distinct` items of its own."""
    supports = ROWS + torch.arange(ROWS)[:, None] * distinct + torch.arange(SUPPORTS) % distinct
    others = {"question": tokens(ROWS * distinct, GQA), "image": regions(ROWS * distinct, False)}
    items = list(range(ROWS * (1 + distinct)))
    return {name: Pool(each, supports, torch.arange(ROWS).roll(1), items) for name, each in others.items()}


def full_size(name: str, answers: int, *overrides: str) -> VqaModule:
    torch.manual_seed(0)
    experiment = load_experiment(name, overrides)
    vocabulary = word_level_definition(f"w{number}" for number in range(WORDS))
    blueprint = Blueprint(answers=list(map(str, range(answers))), feature_width=WIDTH, tokeniser=vocabulary)
    module = VqaModule(
        experiment.backbone_class(experiment.backbone_settings, blueprint), {}, experiment.config.optimiser
    )
    for regulariser in experiment.regularisers:
        module.attach(regulariser)
    return module.to(DEVICE)


def step(loss: Callable[[], Tensor], optimiser: torch.optim.Optimizer, bf16: bool = False) -> Callable[[], None]:
    def run() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bf16):
            value = loss()
        value.backward()
        torch.nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], 5.0)
        optimiser.step()
        optimiser.zero_grad()
        if ON_GPU:
            torch.cuda.synchronize()

    return run


def our_steps(module: VqaModule) -> Callable[[Batch], Callable[[], None]]:
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    optimiser = build_optimiser(module.optimiser, [{"params": weights}], fused=True)
    return lambda batch: step(lambda: module.training_step(batch)["loss"], optimiser, ON_GPU)


@torch.no_grad()
def assert_same_loss(module: VqaModule, plain: Any, plain_loss: Callable[[Any, Batch], Tensor], batch: Batch) -> None:
    """A ratio means nothing unless both sides compute the same."""
    ours, theirs = module.eval().training_step(batch)["loss"], plain_loss(plain.eval(), batch)
    torch.testing.assert_close(ours, theirs, rtol=1e-3 if ON_GPU else 1e-5, atol=0)
    module.train(), plain.train()


def lxmert_steps(compiled: bool) -> Results:
    module, own = full_size("gqa_lxmert_sups", 1842, "backbone.pretrained=null"), samples(ROWS, 1842, GQA)
    for shortcut in ("frozen", "bank"):
        module.attach(Sups(SupsSettings(shortcut=shortcut), shortcut))
    plain, distinct = copy.deepcopy(module.backbone.model).requires_grad_(), pools(SUPPORTS)
    task, full = batch_of(own), batch_of(own, sups=distinct)
    assert_same_loss(module, plain, plain_sups_loss, full)
    with torch.no_grad():  # the bank is timed once it holds every image, as after a part of the first epoch
        module.training_step(batch_of(own, bank=distinct))
    if compiled:
        module.backbone.compile_passes()

    ours, theirs = our_steps(module), torch.optim.AdamW(plain.parameters(), lr=1e-5)
    contenders = {"ours": ours(task), "baseline": step(lambda: plain_lxmert_loss(plain, task), theirs)}
    single = interleaved(contenders, max(ROUNDS, 3), WARM_UP or 1)
    contenders = {
        "sups_step": ours(full),
        "baseline": step(lambda: plain_sups_loss(plain, full), theirs),
        "sups_step_repeats": ours(batch_of(own, sups=pools(SUPPORTS // 2))),
        "sups_fast_step": ours(batch_of(own, frozen=distinct)),
        "sups_bank_step": ours(batch_of(own, bank=distinct)),
    }
    seconds = interleaved(contenders, ROUNDS, WARM_UP)
    baseline = seconds.pop("baseline")
    return {"lxmert_step": result(**single)} | {
        name: result(
            taken, baseline, plain_steps=taken / single["ours"], recipe_hours=GQA_RECIPE_QUESTIONS / ROWS * taken / 3600
        )
        for name, taken in seconds.items()
    }


def base_steps(compiled: bool) -> Results:
    """A task batch with both losses. The costs beside it are of one auxiliary update."""
    module, own = full_size("vqa2_base_skills_concepts", 3129, "regularisers.mlm={}"), samples(ROWS, 3129, VQA)
    plain, places, masked = copy.deepcopy(module), torch.randint(3, (2, ROWS)), own.questions
    drawn = {
        "grounding": GroundingBatch(tokens(4 * ROWS, VQA), regions(4 * ROWS, True), *places),
        "skill": samples(4 * ROWS, 1, VQA),
    }
    full, ours, theirs = batch_of(own, **drawn), our_steps(module), torch.optim.AdamW(plain.parameters(), lr=1e-4)
    assert_same_loss(module, plain, plain_base_loss, full)
    if compiled:
        module.backbone.compile_passes()
    drawn["mlm"] = MaskedBatch(masked, own.images, masked.ids, masked.mask)
    contenders = {"ours": ours(full), "baseline": step(lambda: plain_base_loss(plain, full), theirs)}
    contenders |= {"task": ours(batch_of(own))} | {name: ours(batch_of(None, **{name: drawn[name]})) for name in drawn}
    seconds = interleaved(contenders, max(ROUNDS, 2), WARM_UP or 1)
    costs = {name: seconds[name] / seconds["task"] for name in drawn}
    return {"base_step": result(seconds["ours"], seconds["baseline"], plain_steps=costs)}
