"""Small models of transformers' own classes, with fixed random weights, so that the toy world needs no download."""

import zlib
from typing import Any

import numpy as np
import torch

from compvqa.sources.datasets.toy.lexicon import COLOURS, vocabulary

WITHOUT_ANSWERS = "random-1"  # a revision that checkpoints name; it knows only the questions' words
_ANSWERS = ["yes", "no", *"0123456789", *COLOURS]
_WIDTH, _SIDE = 32, 32
_LAYERS = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_attention_heads": 2}
_VISION = {**_LAYERS, "num_hidden_layers": 1, "image_size": _SIDE, "patch_size": 8}
_SIZE = {"height": _SIDE, "width": _SIDE}
_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}{{ part.text or '<image>' }} {% endfor %}"
    "{{ '[CLS]' if message.role == 'user' else '[SEP]' }}{% endfor %}"
)


def small_blip(revision: str) -> tuple[Any, Any]:
    import transformers as hf

    tokeniser = _tokeniser(revision)
    text = {**_LAYERS, "num_hidden_layers": 2, "encoder_hidden_size": _WIDTH, "vocab_size": len(tokeniser) + 1}
    text |= {"bos_token_id": len(tokeniser), "sep_token_id": tokeniser.sep_token_id, "eos_token_id": 0}
    config = hf.BlipConfig(text_config=text, vision_config=_VISION)
    return hf.BlipProcessor(hf.BlipImageProcessor(size=_SIZE), tokeniser), _drawn(hf.BlipForQuestionAnswering, config)


def small_decoder(revision: str) -> tuple[Any, Any]:
    import transformers as hf

    tokeniser = _tokeniser(revision, eos_token="[SEP]", extra_special_tokens={"image_token": "<image>"})
    text = {**_LAYERS, "num_hidden_layers": 2, "vocab_size": len(tokeniser), "eos_token_id": tokeniser.eos_token_id}
    config = hf.LlavaConfig(
        text_config=hf.LlamaConfig(**text),
        vision_config=hf.CLIPVisionConfig(**_VISION),
        image_token_index=tokeniser.image_token_id,
        vision_feature_layer=-1,
    )
    pictures = hf.CLIPImageProcessor(size=_SIZE, do_center_crop=False)
    processor = hf.LlavaProcessor(pictures, tokeniser, 8, "default", _TEMPLATE, num_additional_image_tokens=1)
    return processor, _drawn(hf.LlavaForConditionalGeneration, config)


def _tokeniser(revision: str, **tokens: Any) -> Any:
    from transformers import BertTokenizer

    words = vocabulary() if revision == WITHOUT_ANSWERS else dict.fromkeys([*vocabulary(), *_ANSWERS])
    return BertTokenizer(vocab={word: index for index, word in enumerate(words)}, **tokens)


@torch.no_grad()
def _drawn(kind: Any, config: Any) -> Any:
    """Checkpoints leave these weights out, so they must not depend on the seed or on a library's own initialisation."""
    with torch.random.fork_rng(devices=[]):
        model = kind(config)
    for name, weight in model.named_parameters():
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(weight.shape)
        is_gain = weight.ndim == 1 and name.endswith("weight")
        weight.copy_(torch.from_numpy(is_gain + noise * (weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.02)))
    return model.eval()
