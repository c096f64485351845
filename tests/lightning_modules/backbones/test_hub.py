"""BLIP and the decoder-only families, against transformers' own forward pass and `generate`, one row at a time."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers as hf
from peft import PeftModel

import small_models as families
from compvqa.datamodules import Regions
from compvqa.datamodules.batches import Samples
from compvqa.lightning_modules.backbones.hub.blip import Blip
from compvqa.lightning_modules.backbones.hub.decoder_entry import arrangement_of, model_inputs
from compvqa.lightning_modules.backbones.hub.prompts import PhotoPrefix
from compvqa.lightning_modules.backbones.hub.vlm import Vlm
from compvqa.lightning_modules.passes import task_pass
from compvqa.sources.errors import UserError
from compvqa.sources.vision.store import padded
from helpers import small
from small_models import PHOTOS, QUESTIONS

FAMILIES = ["blip", "llava", "paligemma", "qwen", "smolvlm", "gemma3"]
MORE = ["llava_next", "onevision", "qwen2", "internvl", "paligemma2", "mistral3"]
ANSWERS = [["yes"], ["light brown", "red"], ["no"], ["a t-shirt"]]
SHARES = [[1.0], [0.9, 0.3], [1.0], [1.0]]
NEW_TOKENS = 14
NUMBERS = torch.tensor([7, 2, 7, 5])  # of PHOTOS, whose first and third are the same


def built(folder, **settings):
    kind = Blip if folder.endswith("blip") else Vlm
    return kind.without_data(kind.settings_type(model=folder, max_new_tokens=NEW_TOKENS, **settings)).eval()


def regions_of(backbone, photos):
    return Regions(*map(torch.from_numpy, padded(backbone.read_photos(photos))))


def ours(backbone):
    fused = backbone.forward_by_photo(backbone.tokeniser(QUESTIONS), regions_of(backbone, PHOTOS), NUMBERS)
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


@pytest.mark.parametrize("family", [*FAMILIES, *(pytest.param(family, marks=pytest.mark.slow) for family in MORE)])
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


@pytest.mark.parametrize("family", ["blip", pytest.param("smolvlm", marks=pytest.mark.slow)])
@torch.no_grad()
def test_the_distribution_along_the_true_answers_gives_transformers_losses(family, folder_of):
    backbone, (processor, model) = built(folder_of(family), lora=None), stock(folder_of(family))
    targets = backbone.tokeniser.targets(None, ANSWERS, SHARES)
    found = backbone.answer_distribution(ours(backbone)[1], targets)
    of_the_truth = found.log_probs.gather(1, targets.ids[targets.ids >= 0][:, None])[:, 0]
    expected = their_losses(processor, model, backbone.settings.prompt)
    torch.testing.assert_close(-found.per_row(of_the_truth), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["blip", pytest.param("smolvlm", marks=pytest.mark.slow)])
@torch.no_grad()
def test_the_best_answers_have_transformers_likelihoods(family, folder_of, monkeypatch):
    backbone, (processor, model) = built(folder_of(family), lora=None), stock(folder_of(family))
    monkeypatch.setattr(backbone, "_as_answer", lambda ids: " ".join(f"t{each}" for each in ids))
    backbone.limit_answers(4)
    fused = ours(backbone)[1][1:2]
    best = backbone.best_answers(fused, 4)
    assert [best[0][0]] == backbone.answer(fused) and len(dict(best)) == 4

    prompt = backbone.settings.prompt.replace("{question}", QUESTIONS[1])
    for answer, probability in best:
        ids = torch.tensor([[int(word[1:]) for word in answer.split()]], dtype=torch.long)
        if family == "blip":
            start = torch.tensor([[model.config.text_config.bos_token_id]])
            inputs = processor(PHOTOS[1], prompt, return_tensors="pt")
            photo = model.vision_model(inputs["pixel_values"])[0]
            question = model.text_encoder(input_ids=inputs["input_ids"], encoder_hidden_states=photo)[0]
            logits = model.text_decoder(input_ids=torch.cat([start, ids], 1), encoder_hidden_states=question).logits
        else:
            inputs = model_inputs(processor, PHOTOS[1], prompt)
            inputs["input_ids"] = torch.cat([inputs["input_ids"], ids], dim=1)
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
            logits = model(**inputs).logits
        chances = logits[0, -ids.shape[1] - 1 :].double().softmax(dim=1)
        expected = chances[:-1].gather(1, ids.T).prod()
        if ids.shape[1] < 4:
            expected *= chances[-1, list(set(backbone.stop_ids))].sum()
        assert probability == pytest.approx(expected.item(), rel=1e-3, abs=0)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        *((family, {"r": 4}) for family in FAMILIES),
        *(pytest.param(family, {"r": 4}, marks=pytest.mark.slow) for family in MORE),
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


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
@torch.no_grad()
def test_blips_two_ways_to_attend_to_the_photo_agree(dtype, tolerance, folder_of):
    backbone = built(folder_of("blip"), dtype=dtype)
    numbers = torch.tensor([1, 1, 1, 0, 0, 1, 0, 0])  # neighbours share a pass, and each photo comes back
    regions = regions_of(backbone, [PHOTOS[number] for number in numbers])
    tokens = backbone.tokeniser(QUESTIONS * 2)
    through_the_queries = backbone(tokens, regions).words
    with_shared_keys = backbone.forward_by_photo(tokens, regions, numbers).words
    torch.testing.assert_close(with_shared_keys, through_the_queries, rtol=0, atol=tolerance)
    other_photos = backbone(tokens, regions.take(torch.arange(8).flip(0))).words
    assert (other_photos - through_the_queries).abs().max() > 3 * tolerance


def rows_through(module):
    """A list that gains the number of rows of each of the module's passes."""
    rows = []
    module.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    return rows


def first_layer_on_the_photo(backbone):
    if isinstance(backbone, Blip):
        return backbone.model.text_encoder.encoder.layer[0].crossattention.self.key
    return backbone.model.get_decoder().layers[0].mlp


@pytest.mark.parametrize("family", ["blip", "llava", "qwen"])
@torch.no_grad()
def test_in_evaluation_the_rows_of_one_photo_share_its_passes(family, folder_of):
    backbone = built(folder_of(family))
    tokens, regions = backbone.tokeniser(QUESTIONS * 3), regions_of(backbone, PHOTOS * 3)
    apart = backbone(tokens, regions)
    adapted, attended = rows_through(backbone.photo_adapter), rows_through(first_layer_on_the_photo(backbone))
    shared = backbone.forward_by_photo(tokens, regions, NUMBERS.repeat(3))
    assert (adapted, attended[0]) == ([3], 3)
    torch.testing.assert_close(shared.words[tokens.mask], apart.words[tokens.mask], rtol=1e-4, atol=1e-4)
    assert backbone.replies(shared) == backbone.replies(apart)


@pytest.mark.parametrize(("family", "checkpointing"), [("smolvlm", False), ("qwen", True), ("gemma3", False)])
def test_in_training_one_pass_over_a_photo_serves_all_its_questions_and_views(family, checkpointing, folder_of):
    backbone = built(folder_of(family), activation_checkpointing=checkpointing)
    weights = [weight for weight in backbone.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data += 0.1 * torch.randn_like(weight)
    targets = backbone.tokeniser.targets(None, ANSWERS, SHARES)
    samples = Samples(NUMBERS, backbone.tokeniser(QUESTIONS), regions_of(backbone, PHOTOS), targets, NUMBERS)
    reworded = backbone.tokeniser(QUESTIONS[::-1])
    apart = sum(backbone.task_loss(backbone(each, samples.images), targets) for each in (samples.questions, reworded))

    attended = rows_through(first_layer_on_the_photo(backbone))
    task = task_pass(backbone, samples, grouped=True)
    (view,) = backbone.view_losses([(backbone.encode_question(reworded), task.image)], task)
    shared = backbone.task_loss(task.fused, targets) + view
    assert attended == [3, 4, 4, 4, 4]  # the photos, and then the questions and the answers of both views
    found, wanted = ((losses, torch.autograd.grad(losses.sum(), weights)) for losses in (shared, apart))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("family", ["blip", "llava"])
@torch.no_grad()
def test_only_their_numbers_make_rows_share_a_photo(family, folder_of):
    backbone = built(folder_of(family), lora=None, freeze_image_encoder=True)
    tokens, regions = backbone.tokeniser(QUESTIONS * 3), regions_of(backbone, PHOTOS[:1] * 12)
    attended = rows_through(first_layer_on_the_photo(backbone))
    for numbers in (None, torch.arange(12)):
        attended.clear()
        backbone.forward_by_photo(tokens, regions, numbers)
        assert attended[0] == 12

    question, shared = backbone.encode_question(tokens), backbone.encode_by_photo(regions, torch.zeros(12, dtype=int))
    states = shared.states.clone()
    states[4, -1] += torch.linspace(-5, 5, backbone.width)
    before, after = (backbone.fuse(question, image).summary for image in (shared, replace(shared, states=states)))
    assert ((before - after).abs().amax(dim=1) > 1e-4).nonzero().tolist() == [[4]]


@pytest.mark.parametrize("family", ["blip", "llava"])
def test_a_trained_image_encoder_sees_each_photo_once_and_sharing_changes_no_gradient(family, folder_of, monkeypatch):
    backbone, seen = built(folder_of(family), lora=None), []
    tokens, regions = backbone.tokeniser(QUESTIONS), regions_of(backbone, PHOTOS)
    encode = backbone.encode_photos
    monkeypatch.setattr(backbone, "encode_photos", lambda photos: seen.append(len(photos)) or encode(photos))

    def gradients(image):
        fused = backbone.fuse(backbone.encode_question(tokens), image)
        loss = backbone.task_loss(fused, backbone.tokeniser.targets(None, ANSWERS, SHARES)).sum()
        return torch.autograd.grad(loss, [weight for weight in backbone.parameters() if weight.requires_grad])

    apart = gradients(backbone.encode_image(regions))
    torch.testing.assert_close(gradients(backbone.encode_by_photo(regions, NUMBERS)), apart, rtol=1e-3, atol=1e-4)
    assert seen == [4, 3]
    distinct = backbone.encode_image(regions.take(torch.tensor([0, 1, 3])))
    shared = gradients(distinct.shared_by(torch.tensor([0, 1, 0, 2])))
    torch.testing.assert_close(shared, apart, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_photos_prefix_keeps_the_layout_that_caches_hold(dtype):
    prefix = PhotoPrefix(torch.tensor([[0.0], [0.5]], dtype=dtype), torch.tensor([151_652, -1]), torch.tensor(300))
    features = prefix.as_features()
    assert features.tolist() == [[0, 2, 80, 101, 0, 1, 44], [0.5, 0, 0, 0, 0, 1, 44]]
    with_padding = torch.cat([features, torch.full_like(features[:1], 7)])
    read = PhotoPrefix.from_features(with_padding[None], torch.tensor([[True, True, False]]))
    assert (read.word_ids.tolist(), read.columns.tolist()) == ([[151_652, -1, -1]], [300])


def test_a_decoders_checkpointed_layers_run_again_and_give_the_same_gradients(folder_of):
    found, passes = [], []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        backbone = copy.deepcopy(built(folder_of("qwen"), activation_checkpointing=checkpointing))
        rows = rows_through(backbone.model.get_decoder().layers[0].input_layernorm)
        ours(backbone)[0].sum().backward()
        found.append([weight.grad for weight in backbone.parameters() if weight.requires_grad])
        passes.append(len(rows))
    assert passes == [3, 6]  # the photo, the question and the answers
    torch.testing.assert_close(*found)


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda folder: hf.Pix2StructConfig().save_pretrained(folder), "encoder-decoder"),
        (lambda folder: hf.MllamaConfig().save_pretrained(folder), "cross-attention"),
        (lambda folder: hf.BlipConfig().save_pretrained(folder), "has the backbone `blip`"),
        (lambda folder: hf.Qwen3VLConfig().save_pretrained(folder), "later layers"),
        (lambda folder: hf.Qwen3VLMoeConfig().save_pretrained(folder), "later layers"),
        (lambda folder: hf.GraniteDoclingConfig().save_pretrained(folder), "later layers"),
    ],
)
def test_a_family_that_cannot_work_is_refused_by_its_config_alone(write, reason, tmp_path):
    write(tmp_path)
    with pytest.raises(UserError, match=reason):
        built(str(tmp_path))


def test_what_no_config_shows_is_refused_by_the_trial_photo(tmp_path):
    processor, model = stock(families.saved(tmp_path, families.qwen, "Qwen3VL"))
    with pytest.raises(UserError, match=r"takes .*deepstack"):
        arrangement_of("lab/small", processor, model)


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
