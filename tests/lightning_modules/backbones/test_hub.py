"""BLIP and the decoder-only families, against transformers' own forward pass and `generate`, one row at a time."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from peft import PeftModel
from PIL import Image

import compvqa
import small_models as families
from compvqa.datamodules import Regions, Targets
from compvqa.evaluating import evaluate_initial_weights, evaluate_run
from compvqa.lightning_modules.backbones.hub import loading
from compvqa.lightning_modules.backbones.hub.blip import Blip
from compvqa.lightning_modules.backbones.hub.decoder_entry import model_inputs
from compvqa.lightning_modules.backbones.hub.settings import BLIP_VQA
from compvqa.lightning_modules.backbones.hub.vlm import Vlm
from compvqa.preparation import check_features, checked_corpus, initial_backbone
from compvqa.run.notes import notes_on_the_data
from compvqa.sources.errors import UserError
from compvqa.sources.vision.store import padded
from helpers import SMALL, assembled, gradients, on_root, small, trained, weights

FAMILIES = ["blip", "llava", "paligemma", "qwen", "smolvlm", "gemma3"]
QUESTIONS = ["Is it red?", "What color is the dog to the left of the {table}", "dog.", "What is it?"]
ANSWERS = [["yes"], ["light brown", "red"], ["no"], ["a t-shirt"]]
SHARES = [[1.0], [0.9, 0.3], [1.0], [1.0]]
PHOTOS = [
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8))
    for seed, size in [(0, (60, 120)), (1, (130, 100)), (0, (60, 120)), (2, (90, 90))]
]
NEW_TOKENS = 14


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return lambda name: (
        str(root / name) if (root / name).exists() else families.saved(root / name, getattr(families, name))
    )


def built(folder, **settings):
    kind = Blip if folder.endswith("blip") else Vlm
    return kind.without_data(kind.settings_type(model=folder, max_new_tokens=NEW_TOKENS, **settings)).eval()


def ours(backbone):
    regions = Regions(*map(torch.from_numpy, padded(backbone.read_photos(PHOTOS))))
    fused = backbone(backbone.tokeniser(QUESTIONS), regions)
    return backbone.task_loss(fused, backbone.tokeniser.targets(None, ANSWERS, SHARES)), fused


def stock(folder):
    kind = hf.BlipForQuestionAnswering if folder.endswith("blip") else hf.AutoModelForImageTextToText
    return hf.AutoProcessor.from_pretrained(folder), kind.from_pretrained(folder).eval()


def their_loss(processor, model, prompt, photo, answer):
    words = processor.tokenizer
    if isinstance(processor, hf.BlipProcessor):
        labels = words([answer], return_tensors="pt")["input_ids"]
        labels[:, 0] = model.config.text_config.bos_token_id  # as `generate` starts
        return model(**processor(photo, prompt, return_tensors="pt"), labels=labels).loss
    if isinstance(processor, hf.PaliGemmaProcessor):
        return model(**processor(images=photo, text="<image>" + prompt, suffix=answer, return_tensors="pt")).loss
    asked = [{"role": "user", "content": [{"type": "image", "image": photo}, {"type": "text", "text": prompt}]}]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    start = processor.apply_chat_template(asked, add_generation_prompt=True, **options)["input_ids"].shape[1]
    inputs = processor.apply_chat_template(
        [*asked, {"role": "assistant", "content": [{"type": "text", "text": answer}]}], **options
    )
    if isinstance(processor, hf.LlavaProcessor):  # its template ends a turn with a space
        inputs["input_ids"][0, -1] = words.eos_token_id
    labels = inputs["input_ids"].clone()
    labels[0, :start] = labels[0, start + labels[0, start:].tolist().index(words.eos_token_id) + 1 :] = -100
    return model(**inputs, labels=labels).loss


def their_losses(processor, model, template):
    prompts = [template.replace("{question}", question) for question in QUESTIONS]
    return torch.stack(
        [
            sum(
                share / sum(shares) * their_loss(processor, model, prompt, photo, answer)
                for answer, share in zip(answers, shares, strict=True)
            )
            for prompt, photo, answers, shares in zip(prompts, PHOTOS, ANSWERS, SHARES, strict=True)
        ]
    )


def their_reply(processor, model, prompt, photo):
    if is_blip := isinstance(processor, hf.BlipProcessor):
        inputs = processor(photo, prompt, return_tensors="pt")
    else:
        inputs = model_inputs(processor, photo, prompt)
        inputs.pop("labels", None)
    ids = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0].tolist()
    ids = ids[1 if is_blip else inputs["input_ids"].shape[1] :]
    return ids[:-1] if ids[-1] in (processor.tokenizer.eos_token_id, processor.tokenizer.sep_token_id) else ids


@pytest.mark.parametrize("family", FAMILIES)
def test_losses_gradients_and_greedy_answers_equal_transformers_own(family, folder_of):
    backbone, (processor, model) = built(folder_of(family), lora=None), stock(folder_of(family))
    losses, expected = ours(backbone)[0], their_losses(processor, model, backbone.settings.prompt)
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-4)
    losses.sum().backward(), expected.sum().backward()
    found, wanted = (
        {name: p.grad for name, p in each.named_parameters() if p.grad is not None} for each in (backbone.model, model)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-2, atol=1e-3)
    assert found.keys() == {name for name, weight in backbone.model.named_parameters() if weight.requires_grad}
    with torch.no_grad():
        prompts = [backbone.settings.prompt.replace("{question}", question) for question in QUESTIONS]
        replies = [their_reply(processor, model, *pair) for pair in zip(prompts, PHOTOS, strict=True)]
        assert backbone.replies(ours(backbone)[1]) == replies


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        *((family, {"r": 4}) for family in FAMILIES),
        ("blip", {"use_dora": True, "use_rslora": True, "target_modules": ["value"]}),
    ],
)
def test_an_exported_adapter_gives_the_same_losses_under_peft_alone_and_merged(family, lora, folder_of, tmp_path):
    backbone = built(folder_of(family), lora=lora)
    with torch.no_grad():
        for weight in filter(lambda each: each.requires_grad, backbone.parameters()):
            weight += 0.1 * torch.randn_like(weight)
    assert (backbone.photo_adapter is None) == (family == "gemma3")
    assert all("lora_" in name or "photo_adapter" in name for name in backbone.state_dict())
    backbone.export_files(tmp_path, tmp_path, ())
    processor, model = stock(folder_of(family))
    untrained = their_losses(processor, model, backbone.settings.prompt)
    adapted = PeftModel.from_pretrained(model, tmp_path / "adapter").eval()
    expected = their_losses(processor, adapted.get_base_model(), backbone.settings.prompt)
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    for merged in (model, type(model).from_pretrained(tmp_path / "merged")):
        torch.testing.assert_close(
            their_losses(processor, merged, backbone.settings.prompt), expected, rtol=1e-3, atol=1e-3
        )
    assert (expected - untrained).abs().max() > 0.01
    for learning in (True, False):  # evaluation shares a photo's work
        with torch.set_grad_enabled(learning):
            torch.testing.assert_close(ours(backbone)[0], expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", ["blip", "qwen"])
def test_half_precision_weights_train_float32_adapters(family, folder_of):
    backbone = built(folder_of(family), dtype="bfloat16")
    losses, fused = ours(backbone)
    losses.sum().backward()
    assert {weight.grad.dtype for weight in backbone.parameters() if weight.requires_grad} == {torch.float32}
    torch.testing.assert_close(losses, ours(built(folder_of(family)))[0], rtol=0.05, atol=0)
    assert len(backbone.answer(fused)) == len(QUESTIONS)


def test_blips_two_ways_to_attend_to_the_photo_agree(folder_of):
    backbone = built(folder_of("blip"))
    regions = Regions(*map(torch.from_numpy, padded(backbone.read_photos(PHOTOS[:1] * 8))))
    tokens = backbone.tokeniser(QUESTIONS * 2)
    through_the_queries = backbone(tokens, regions).words
    with torch.no_grad():
        torch.testing.assert_close(backbone(tokens, regions).words, through_the_queries, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda folder: hf.Pix2StructConfig().save_pretrained(folder), "encoder-decoder"),
        (lambda folder: hf.MllamaConfig().save_pretrained(folder), "cross-attention"),
        (lambda folder: hf.BlipConfig().save_pretrained(folder), "has the backbone `blip`"),
        (lambda folder: families.saved(folder, families.qwen, "Qwen3VL"), "takes .*deepstack"),
    ],
)
def test_a_family_that_cannot_work_is_refused_with_the_reason(write, reason, tmp_path):
    write(tmp_path)
    with pytest.raises(UserError, match=reason):
        built(str(tmp_path))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lora.lora_alfa=2", "lora_alpha"),
        ("lora.bias=all", "must keep its default"),
        ("lora.r=0", "above 0"),
        ("prompt=x", "must hold"),
    ],
)
def test_wrong_settings_are_refused_with_the_config(override, message):
    with pytest.raises(UserError, match=message):
        small("gqa_vlm", f"backbone.{override}")


@pytest.mark.parametrize("name", ["gqa_blip_sups", "gqa_vlm_sups"])
@pytest.mark.parametrize("modality", ["question", "image"])
def test_every_term_of_sups_has_a_gradient(name, modality):
    module, batches = assembled(small(name, f"regularisers.sups.modality={modality}"))
    for term in module.train().terms(batches[0]).values():
        trainable = [weight for weight in module.parameters() if weight.requires_grad]
        assert any(
            each is not None and each.any()
            for each in torch.autograd.grad(term.value, trainable, retain_graph=True, allow_unused=True)
        )


@pytest.mark.parametrize(
    ("name", "family", "modality", "lora"),
    [
        ("gqa_vlm_sups", "gemma3", "image", "r=8"),
        ("gqa_blip_sups", "blip", "question", "target_modules=[intermediate.dense]"),
    ],
)
@pytest.mark.parametrize("command", ["train", "prepare"])
def test_sups_refuses_a_contrastive_loss_that_trains_nothing_before_mining(
    command, name, family, modality, lora, folder_of, cli, monkeypatch, tmp_path
):
    monkeypatch.setattr("compvqa.preparation.mined_by", lambda *arguments: pytest.fail("it mines"))
    settings = [
        f"backbone.model={folder_of(family)}",
        f"backbone.lora.{lora}",
        f"regularisers.sups.modality={modality}",
    ]
    status, _, message = cli(command, name, *SMALL, *settings, f"run_dir={tmp_path}")
    assert status == 2 and f"would train nothing, since the backbone's {modality} encoding" in message
    experiment = small(name, *settings, "regularisers.sups.modality=both")
    assert initial_backbone(experiment, checked_corpus(experiment)).frozen_encodings() == {modality}


@pytest.mark.parametrize("name", ["gqa_blip_sups", "gqa_vlm_sups"])
def test_the_cache_changes_no_gradient_and_answers_outside_the_list_are_trained(name):
    found = []
    for cached in (True, False):
        settings = [f"backbone.cache_images={cached}", "data.features.dtype=float32", "data.answers.min_count=9"]
        module, batches = assembled(small(name, *settings, "regularisers.sups.variant=osb"))
        found.append(gradients(module.train(), batches[0]))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    _, tokens, regions, targets = batches[0].samples
    fused, listed = module.backbone(tokens, regions), targets.scores.any(dim=1)
    losses = module.backbone.task_loss(fused, targets)
    assert listed.any() and not listed.all() and losses.all()
    torch.testing.assert_close(module.backbone.task_loss(fused, Targets(targets.scores)), losses * listed)


@pytest.mark.parametrize("name", ["gqa_blip", "gqa_vlm"])
def test_weight_zero_is_the_baseline_and_a_resumed_run_is_a_whole_one(name, tmp_path):
    from lightning import Callback

    class Crash(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            assert batch.task_step < 3

    short = [
        "trainer.max_steps=4",
        "checkpoint.every_n_steps=2",
        "backbone.lora.lora_dropout=0.1",
        "optimiser.average=0.9",
        "data.evaluate=[val]",
    ]
    whole = trained(tmp_path / "whole", name, *short)
    zero = [
        "regularisers.sups={k_q: 2, k_v: 2, lambda_q: 0, lambda_v: 0, lambda_c: 0}",
        "regularisers.grounding.weight=0",
    ]
    torch.testing.assert_close(
        weights(trained(tmp_path / "zero", name, *short, *zero)), weights(whole), rtol=0, atol=1e-6
    )
    with pytest.raises(AssertionError):
        trained(tmp_path / "resumed", name, *short, callbacks=[Crash()])
    torch.testing.assert_close(weights(trained(tmp_path / "resumed", name, *short)), weights(whole), rtol=0, atol=0)
    assert all("lora_" in key or "photo_adapter" in key for key in weights(whole))
    second = trained(tmp_path / "second", name, "trainer.max_steps=1", "data.evaluate=[val]", f"init_from={whole.path}")
    assert second.finished


@pytest.mark.parametrize(("name", "family"), [("gqa_blip", "blip"), ("gqa_vlm", "llava")])
def test_untrained_weights_are_scored_and_asked_by_name_with_no_training_split(name, family, folder_of, toy_copy, cli):
    (toy_copy / "train_balanced_questions.json").unlink()
    settings = [
        *on_root(toy_copy),
        f"backbone.model={folder_of(family)}",
        "backbone.max_new_tokens=3",
        "data.whole_texts=false",
        "data.evaluate=[testdev]",
    ]
    runs = [
        evaluate_initial_weights(small(each, *settings, "data.features.dtype=float32", f"run_dir={toy_copy / each}"))
        for each in (name, "gqa_zero_shot")
    ]
    first, second = (json.loads((run.path / "predictions/testdev.json").read_text()) for run in runs)
    assert first == second
    for run in runs:
        notes = " ".join(run.metrics()["testdev"]["notes"])
        assert "is unknown, and may hold" in notes and "random" not in notes and "answer list" not in notes
    row = json.loads((toy_copy / "testdev_balanced_questions.json").read_text())[first[0]["questionId"]]
    question = (toy_copy / f"images/{row['imageId']}.jpg", row["question"])
    for each in (name, "gqa_zero_shot"):
        assert cli("ask", each, *question, *settings[2:4])[1] == first[0]["prediction"] + "\n"


def test_a_local_model_goes_with_its_export_and_may_not_change(folder_of, tmp_path):
    model = shutil.copytree(folder_of("qwen"), tmp_path / "model")
    run = trained(tmp_path / "run", "gqa_vlm", f"backbone.model={model}", "trainer.max_steps=2", "data.evaluate=[val]")
    answers = compvqa.load(run.path).predict(PHOTOS, QUESTIONS)
    export = compvqa.load(run.path).export(tmp_path / "export")
    (model / "config.json").write_text((model / "config.json").read_text() + " ")
    with pytest.raises(UserError, match="have changed since"):
        compvqa.load(run.path)
    shutil.rmtree(model)
    assert compvqa.load(export).predict(PHOTOS, QUESTIONS) == answers
    assert not [path for path in export.rglob("*.*") if str(tmp_path).encode() in path.read_bytes()]


def test_blip_declares_what_it_saw():
    experiment = small("vqa2_blip", f"backbone.model={BLIP_VQA}")
    seen = dict.fromkeys(experiment.backbone_settings.published().seen, BLIP_VQA)
    notes = " ".join(notes_on_the_data(experiment, "novel", None, "", None, seen))
    assert "score is inflated" in notes and "not novel to it" in notes
    assert "Visual Genome" in experiment.backbone_settings.caveats()[0]


def test_a_run_on_staged_encodings_can_be_evaluated(tmp_path):
    staging = f"data.features.stage_to={tmp_path / 'node'}"
    run = trained(tmp_path / "run", "gqa_vlm", staging, "trainer.max_steps=1", "data.evaluate=[val]")
    assert list((tmp_path / "node").rglob("features.bin"))
    assert run.checkpoint("last")["compvqa"]["features"]["width"] is None
    assert evaluate_run(run.path) == run
    with_a_width = run.checkpoint("last")["compvqa"]["features"] | {"width": 38}  # as 82bff9b recorded it
    check_features(with_a_width, checked_corpus(run.experiment()), run.path)


@pytest.mark.parametrize(("name", "family"), [("gqa_blip", "blip"), ("gqa_vlm", "llava")])
def test_the_auxiliary_heads_train_on_half_precision_weights(name, family, folder_of):
    losses = ["regularisers={grounding: {}, skill: {}, mlm: {}}", "auxiliary={p_sep: 1.0, update: joint}"]
    module, batches = assembled(small(name, f"backbone.model={folder_of(family)}", "backbone.dtype=bfloat16", *losses))
    loss, found = gradients(module.train(), batches[0])
    assert loss.isfinite()
    assert {key.split(".")[1] for key, each in found.items() if key.startswith("heads.") and each.any()} == {
        "grounding",
        "skill",
        "mlm",
    }


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize(("name", "family"), [("gqa_blip", "blip"), ("gqa_vlm", "qwen")])
def test_full_fine_tuning_from_half_precision_loses_no_update(name, family, frozen, folder_of):
    settings = ["backbone.lora=null", "backbone.dtype=bfloat16", f"backbone.freeze_image_encoder={frozen}"]
    module, batches = assembled(small(name, f"backbone.model={folder_of(family)}", *settings))
    learning = [weight for weight in module.parameters() if weight.requires_grad]
    before = [weight.detach().clone() for weight in learning]
    gradients(module.train(), batches[0])
    torch.optim.Adam(learning, lr=1e-5).step()
    moved = torch.cat([(new != old)[new.grad.abs() > 1e-6] for new, old in zip(learning, before, strict=True)])
    assert moved.all()
    assert len(module.backbone.eval().read_photos(PHOTOS)) == len(PHOTOS)


@pytest.mark.parametrize("tiled", [True, False])
def test_tiled_photos_get_no_grounding_recall(tiled, folder_of, tmp_path):
    model = f"backbone.model={folder_of('smolvlm' if tiled else 'llava')}"
    run = evaluate_initial_weights(small("gqa_vlm", model, "data.evaluate=[val]", f"run_dir={tmp_path}"))
    scores, examples = run.metrics()["val"], json.loads((tmp_path / "records/val.examples.json").read_text())
    assert ("grounding_recall" in scores) == any(each["grounding"] for each in examples) == (not tiled)
    assert ("no grounding recall" in " ".join(scores["notes"])) == tiled


@pytest.fixture
def publish(folder_of, tmp_path, monkeypatch):
    """Puts a commit of the model `lab/small` into an offline hub cache, as its latest."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--lab--small"

    def commit(name):
        folder = shutil.copytree(folder_of("llava"), repository / "snapshots" / name)
        (folder / "config.json").write_text((folder / "config.json").read_text() + " " * int(name[0]))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(name)
        loading._commit.cache_clear()  # as in a new process

    return commit


def test_a_run_keeps_its_commit_and_encodings_when_the_hub_moves_on(publish, tmp_path, monkeypatch):
    settings = ["gqa_vlm", "backbone.model=lab/small", "data.evaluate=[val]"]
    publish("1" * 40)
    trained(tmp_path / "run", *settings, "trainer.max_steps=1")
    publish("2" * 40)
    monkeypatch.setattr(Vlm, "encode_photos", lambda *arguments: pytest.fail("it encodes again"))
    run = trained(tmp_path / "run", *settings, "trainer.max_steps=2")
    assert evaluate_run(run.path) == run
    second = trained(tmp_path / "second", *settings, "trainer.max_steps=1", f"init_from={run.path}")
    assert second.checkpoint("last")["compvqa"]["blueprint"]["architecture"]["revision"] == "1" * 40


@pytest.mark.parametrize("name", ["gqa_blip", "gqa_vlm"])
def test_a_toy_run_on_the_first_stand_in_is_evaluated_on_it(name, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("compvqa.lightning_modules.backbones.hub.backbone.revision_of", lambda settings: "random-1")
        run = trained(tmp_path, name, "trainer.max_steps=1", "data.evaluate=[val]", "data.whole_texts=false")
    assert "cannot be written" in " ".join(run.metrics()["val"]["notes"])
    assert evaluate_run(run.path) == run
