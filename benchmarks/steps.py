"""Times full-size training steps beside plain baselines, interleaved, and writes runs/bench.json.

The weights and the inputs are random, with GQA's question lengths. Supports are distinct within a batch.
On a GPU, ours runs in bfloat16 and the baseline in float32; `*_bf16` cases give the baseline bfloat16 too.
"""

import copy
import statistics
import time
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.nn import functional as F

from compvqa.callbacks.sups_draws import Pool
from compvqa.config import load_experiment
from compvqa.datamodules import Batch, Regions, Targets, Tokens
from compvqa.datamodules.batches import Samples
from compvqa.datamodules.tokeniser import word_level_definition
from compvqa.evaluation.text_tables import text_table
from compvqa.lightning_modules import Blueprint, VqaModule
from compvqa.lightning_modules.optimisation import build_optimiser
from compvqa.sources.atomic import write_json

TOKENS, REGIONS, WIDTH, ANSWERS, SUPPORTS = 20, 36, 2048, 1842, 10
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def random_tokens(rows: int) -> Tokens:
    lengths = (11.8 + 3.5 * torch.randn(rows)).round().clamp(5, TOKENS)
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    return Tokens(torch.randint(1, 30_000, mask.shape) * mask, mask, torch.zeros(*mask.shape, 2))


def random_regions(rows: int) -> Regions:
    return Regions(torch.rand(rows, REGIONS, WIDTH), torch.rand(rows, REGIONS, 4), torch.ones(rows, REGIONS).bool())


def random_batch(rows: int) -> Batch:
    targets = Targets(F.one_hot(torch.randint(ANSWERS, (rows,)), ANSWERS).float())
    samples = Samples(torch.arange(rows), random_tokens(rows), random_regions(rows), targets)
    indices = rows + torch.arange(rows * SUPPORTS).view(rows, SUPPORTS), torch.arange(rows).roll(1)
    others = {"question": random_tokens(rows * SUPPORTS), "image": random_regions(rows * SUPPORTS)}
    drawn = {"sups": {modality: Pool(items, *indices) for modality, items in others.items()}}
    return move_data_to_device(Batch(0, 0, 0, True, samples, drawn), DEVICE)


def padded(tokens: Tokens) -> tuple[Tensor, Tensor]:
    ids, mask = (F.pad(part.long(), (0, TOKENS - part.shape[1])) for part in (tokens.ids, tokens.mask))
    return ids, mask


def bce(logits: Tensor, batch: Batch) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, batch.samples.targets.scores, reduction="sum") / len(logits)


def plain_lxmert_loss(model: Any, batch: Batch) -> Tensor:
    (ids, mask), images = padded(batch.samples.questions), batch.samples.images
    outputs = model(input_ids=ids, attention_mask=mask, visual_feats=images.features, visual_pos=images.boxes)
    return bce(outputs.question_answering_score, batch)


def plain_sups_loss(model: Any, batch: Batch) -> Tensor:
    """transformers' layers, with one pass per support."""
    encoder = model.lxmert.encoder

    def additive(mask: Tensor) -> Tensor:
        return (1.0 - mask[:, None, None]) * -1e4

    def question(ids: Tensor, mask: Tensor) -> Tensor:
        states = model.lxmert.embeddings(ids, torch.zeros_like(ids))
        for layer in encoder.layer:
            states = layer(states, additive(mask))[0]
        return states * mask[..., None]

    def image(features: Tensor, boxes: Tensor) -> Tensor:
        states = encoder.visn_fc(features, boxes)
        for layer in encoder.r_layers:
            states = layer(states)[0]
        return states

    def loss(words: Tensor, mask: Tensor, regions: Tensor) -> Tensor:
        for layer in encoder.x_layers:
            words, regions = layer(words, additive(mask), regions, None)[:2]
        return bce(model.answer_head(model.lxmert.pooler(words)), batch)

    def g(first: Tensor, second: Tensor) -> Tensor:
        return F.cosine_similarity(first.flatten(1), second.flatten(1))

    def rebuilt(own: Tensor, supports: list[Tensor]) -> Tensor:
        weights = torch.stack([g(own, support) for support in supports]).softmax(dim=0)
        return (weights[..., None, None] * torch.stack(supports)).sum(dim=0)

    (ids, mask), drawn = padded(batch.samples.questions), batch.drawn["sups"]
    (other_ids, other_mask), others = padded(drawn["question"].others), drawn["image"].others
    slots = [slice(k, None, SUPPORTS) for k in range(SUPPORTS)]
    q, v = question(ids, mask), image(*batch.samples.images[:2])
    q_r = rebuilt(q, [question(other_ids[slot], other_mask[slot]) for slot in slots])
    v_r = rebuilt(v, [image(others.features[slot], others.boxes[slot]) for slot in slots])
    union = other_mask.unflatten(0, (-1, SUPPORTS)).amax(dim=1)
    pulled, pushed = g(q, q_r).exp() + g(v, v_r).exp(), g(q, q.roll(1, 0)).exp() + g(v, v.roll(1, 0)).exp()
    contrastive = -(pulled / (pulled + pushed)).log().mean()
    return loss(q, mask, v) + 0.5 * loss(q_r, union, v) + 0.5 * loss(q, mask, v_r) + contrastive


def timed_step(loss: Callable[[], Tensor], optimiser: torch.optim.Optimizer, bf16: bool) -> Callable[[], float]:
    def step() -> float:
        start = time.perf_counter()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=bf16):
            value = loss()
        optimiser.zero_grad()
        value.backward()
        torch.nn.utils.clip_grad_norm_(optimiser.param_groups[0]["params"], 5.0)
        optimiser.step()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return step


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=32 if on_gpu else 16)
    parser.add_argument("--repeats", type=int, default=20 if on_gpu else 2)
    parser.add_argument("--out", type=Path, default=Path("runs/bench.json"))
    options = parser.parse_args()

    torch.manual_seed(0)
    experiment = load_experiment("gqa_lxmert_sups", ["backbone.pretrained=null"])
    answers = list(map(str, range(ANSWERS)))
    blueprint = Blueprint(answers=answers, feature_width=WIDTH, tokeniser=word_level_definition([]))
    module = VqaModule(
        experiment.backbone_class(experiment.backbone_settings, blueprint), {}, experiment.config.optimiser
    )
    module.attach(experiment.regularisers[0])
    module.to(DEVICE).train()
    plain = copy.deepcopy(module.backbone.model).requires_grad_()
    ours = build_optimiser(module.optimiser, module.backbone.parameter_groups(), fused=True)
    theirs = torch.optim.AdamW(plain.parameters(), lr=1e-5)
    batch = random_batch(options.batch_size)

    module.eval(), plain.eval()
    with torch.no_grad():  # a ratio means nothing unless both sides compute the same loss
        torch.testing.assert_close(
            module.training_step(batch)["loss"], plain_sups_loss(plain, batch), rtol=1e-4, atol=0
        )
    module.train(), plain.train()

    results = {}
    cases = {"lxmert_step": (batch._replace(drawn={}), plain_lxmert_loss), "sups_step": (batch, plain_sups_loss)}
    for name, (inputs, plain_loss) in cases.items():
        for suffix in ("", "_bf16") if on_gpu else ("",):
            steps = (
                timed_step(lambda x=inputs: module.training_step(x)["loss"], ours, on_gpu),
                timed_step(lambda x=inputs, loss=plain_loss: loss(plain, x), theirs, bool(suffix)),
            )
            rounds = [[step() for step in steps] for _ in range(options.repeats + (3 if on_gpu else 1))]
            fast, slow = map(statistics.median, zip(*rounds[-options.repeats :], strict=True))
            results[name + suffix] = {"ours": fast, "baseline": slow, "ratio": slow / fast}
            print(f"timed {name}{suffix}", flush=True)
    write_json(options.out, results)
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, batch {options.batch_size}, torch {torch.__version__}")
    rows = [[name, 1000 * each["ours"], 1000 * each["baseline"], each["ratio"]] for name, each in results.items()]
    print(text_table([["case", "ours (ms)", "baseline (ms)", "ratio"], *rows]))


if __name__ == "__main__":
    main()
