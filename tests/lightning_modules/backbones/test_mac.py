import pytest
import torch
from torch.nn import functional as F

from compvqa.config import load_experiment
from compvqa.datamodules import Regions
from compvqa.datamodules.tokeniser import word_level_definition
from compvqa.lightning_modules.backbone import Blueprint
from compvqa.lightning_modules.backbones.common.reasoning import read_out
from compvqa.lightning_modules.backbones.mac import Mac, MacSettings
from compvqa.lightning_modules.optimisation import learning_rate

TEXTS = ["what colour is the dog", "any cat"]


def blueprint(answers, feature_width):
    names = list(map(str, range(answers)))
    return Blueprint(answers=names, feature_width=feature_width, tokeniser=word_level_definition(TEXTS))


@pytest.fixture
def mac():
    torch.manual_seed(0)
    model = Mac(MacSettings(word_width=6, width=8), blueprint(5, 7)).double().requires_grad_(False)
    for weight in model.parameters():
        weight.normal_(std=0.5)
    mask = torch.arange(4) < torch.tensor([[3], [4]])
    return model, model.tokeniser(TEXTS), Regions(torch.randn(2, 4, 7), torch.rand(2, 4, 4), mask)


def weighted(items, logits):
    return sum(share * item for share, item in zip(torch.cat(logits).softmax(dim=0), items, strict=True))


def slow_mac(model, ids, features):
    """One unpadded sample, a word and an object at a time."""
    cell, words = model.cell, model.lstm(model.embedding(ids))[0]
    q = torch.cat([words[-1, :4], words[0, 4:]])
    knowledge = [model.region_projection(feature / feature.norm()) for feature in features.double()]
    m = model.first_memory
    for step in range(4):
        u = model.per_step[step](F.elu(model.shared_query(q)))
        c = weighted(words, [cell.word_attention.score(u * word) for word in words])
        logits = []
        for k in map(cell.project_knowledge, knowledge):
            interaction = cell.interact[2](F.elu(cell.interact[0](torch.cat([k * cell.project_memory(m), k]))))
            logits.append(cell.score(F.elu(interaction * c)))
        m = cell.write(torch.cat([m, weighted(knowledge, logits)]))
    q = model.output_question(q)
    return model.classifier(F.elu(model.output(torch.cat([m, q, m * q]))))


def test_logits_match_a_slow_reference(mac):
    model, tokens, regions = mac
    for row, logits in enumerate(model.eval().logits(model(tokens, regions))):
        expected = slow_mac(model, tokens.ids[row, tokens.mask[row]], regions.features[row, regions.mask[row]])
        torch.testing.assert_close(logits, expected, atol=1e-5, rtol=1e-5)


def test_every_step_reads_the_memory_through_one_dropout_mask(mac):
    model, tokens, regions = mac
    masks = []
    model.cell.register_forward_pre_hook(lambda _, inputs: masks.append(inputs[2]))
    model.train()(tokens, regions)
    assert len(masks) == 4
    assert not masks[0].all()
    assert all(mask.equal(masks[0]) for mask in masks)


def test_the_read_out_gives_a_word_the_real_region_that_resembles_it():
    torch.manual_seed(0)
    regions = torch.randn(1, 3, 256)
    words, states = read_out(regions[:, 1:], 0.01 * regions, torch.tensor([[True, True, False]]))
    torch.testing.assert_close(words[0, 0], 2 * states[0, 1], atol=1e-3, rtol=1e-3)
    assert F.cosine_similarity(words[0, 1] - states[0, 2], states[0, 2], dim=0).abs() < 0.3


def test_the_full_size_model_has_the_published_shapes():
    with torch.device("meta"):
        model = Mac(MacSettings(), blueprint(1843, 2048))
    d = 512
    square = d * d + d
    inputs = 2 * 4 * 256 * (300 + 256 + 2) + 2049 * d + d
    control, read, write = 5 * square + d, 3 * square + (2 * d + 1) * d + d, (2 * d + 1) * d
    output = square + (3 * d + 1) * d + (d + 1) * 1843
    found = sum(weight.numel() for weight in model.parameters()) - model.embedding.weight.numel()
    assert found == inputs + control + read + write + output


def test_the_rate_halves_three_times():
    settings = load_experiment("gqa_mac", []).config.optimiser
    rates = [learning_rate(settings, epoch, 25, 1) for epoch in range(25)]
    assert rates == [3e-4] * 10 + [1.5e-4] * 5 + [7.5e-5] * 5 + [3.75e-5] * 5
