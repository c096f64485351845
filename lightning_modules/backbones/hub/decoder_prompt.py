"""Takes a model's prompt apart, into its fixed tokens and the question's, and checks that against its processor."""

from dataclasses import dataclass
from itertools import product, takewhile
from typing import Any

from compvqa.datamodules.prompts import Frame, PromptTokeniser, Reply
from compvqa.datamodules.tokeniser import whole_encoder
from compvqa.lightning_modules.backbones.hub.decoder_entry import chat, model_inputs, trial_photo
from compvqa.lightning_modules.backbones.hub.loading import Unsupported
from compvqa.lightning_modules.backbones.hub.settings import HubSettings

# They begin and end in the ways that may share a token with the text around them.
_TRIALS = ("What is this?", "is it red", "2 dogs.", '"Dog" (left)')
_QUESTION, _ANSWER = "QUESTION0", "ANSWER0"
_WIDEST_MARGIN = 4
_LONGEST_QUESTION = 2048  # tokens; with a photo's, that fits the shortest contexts in use


@dataclass(frozen=True)
class Prompt:
    """After the photo's last token come `head`, the question and `tail`."""

    head: list[int]
    tail: list[int]
    tokeniser: PromptTokeniser
    stop_ids: list[int]


def prompt_of(settings: HubSettings, processor: Any, model: Any) -> Prompt:
    words, photo = processor.tokenizer, trial_photo()
    definition = words.backend_tokenizer.to_str()
    encoder, rows = whole_encoder(definition), []
    for question in _TRIALS:
        ids = model_inputs(processor, photo, settings.prompt.replace("{question}", question))["input_ids"][0].tolist()
        rows.append(ids[len(ids) - ids[::-1].index(model.config.image_token_id) :])
    head = _common_start(rows)
    tail = _common_start([row[len(head) :][::-1] for row in rows])[::-1]
    wanted = [row[len(head) : len(row) - len(tail)] for row in rows]
    if not any(wanted):
        raise Unsupported(settings.model, "its prompt puts the question before the photo")

    asked, answered = _texts(processor, settings.prompt.replace("{question}", _QUESTION))
    before, _, after = asked.partition(_QUESTION)
    frames = (Frame(before, after, (lead, trail)) for lead, trail in product(range(_WIDEST_MARGIN), repeat=2))
    spelt = ((each, [[token for token, *_ in each.tokens(encoder, text)] for text in _TRIALS]) for each in frames)
    if (frame := next((each for each, found in spelt if found == wanted), None)) is None:
        raise Unsupported(settings.model, "its processor splits a question otherwise than its tokeniser does")

    listed = model.generation_config.eos_token_id
    stop_ids = [
        each for each in (*(listed if isinstance(listed, list) else [listed]), words.eos_token_id) if each is not None
    ]
    lead, _, closing = answered.removeprefix(asked).partition(_ANSWER) if answered.startswith(asked) else ("", "", "")
    closers = [each for each in encoder.encode(closing, add_special_tokens=False).ids if each in stop_ids]
    context = asked if getattr(processor, "chat_template", None) else ""  # as PaliGemma's processor has its suffix
    reply = Reply(context, lead, [*closers, *stop_ids][0], settings.max_new_tokens)
    pad = words.pad_token or words.eos_token
    mask = words.mask_token or words.unk_token or pad  # any token that no question has will do
    tokeniser = PromptTokeniser(definition, settings.max_tokens, pad, mask, frame, reply, _LONGEST_QUESTION)
    return Prompt(head, tail, tokeniser, stop_ids)


def _common_start(rows: list[list[int]]) -> list[int]:
    return [column[0] for column in takewhile(lambda each: len(set(each)) == 1, zip(*rows, strict=False))]


def _texts(processor: Any, text: str) -> tuple[str, str]:
    """The prompt, and the same with an answer after it."""
    if not getattr(processor, "chat_template", None):
        asked = f"{getattr(processor, 'image_token', '')}{text}\n"
        return asked, asked + _ANSWER
    answer = {"role": "assistant", "content": [{"type": "text", "text": _ANSWER}]}
    asked = processor.apply_chat_template(chat(text), add_generation_prompt=True)
    return asked, processor.apply_chat_template([*chat(text), answer])
