"""Turns BEiT-3's SentencePiece model into a `tokenizers` definition, which has offsets and fits in a checkpoint."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from compvqa.sources.errors import UserError

PAD, MASK = "<pad>", "<mask>"
_XLMR_FIRST = ("<s>", PAD, "</s>", "<unk>")  # in place of the model's own first three, so other ids move up by one
_SENTENCEPIECE_FIRST = ("<unk>", "<s>", "</s>")


def sentencepiece_definition(path: Path) -> str:
    """`<s> pieces </s>` in XLM-R's numbering, where `<mask>` follows the last piece."""
    model = _read_model(path)
    pieces = [(piece.piece, piece.score) for piece in model.pieces[len(_SENTENCEPIECE_FIRST) :]]
    vocabulary = [*((token, 0.0) for token in _XLMR_FIRST), *pieces, (MASK, 0.0)]
    if model.trainer_spec.model_type == model.trainer_spec.UNIGRAM:
        tokenizer = Tokenizer(models.Unigram(vocabulary, _XLMR_FIRST.index("<unk>"), False))
    else:
        ids = {token: index for index, (token, _) in enumerate(vocabulary)}
        tokenizer = Tokenizer(models.BPE(ids, _merges(dict(pieces)), unk_token="<unk>", fuse_unk=True))
    character_map = model.normalizer_spec.precompiled_charsmap
    if character_map:
        tokenizer.normalizer = normalizers.Precompiled(character_map)
    # Words are split first, so that no token's span takes in the space before it.
    words = pre_tokenizers.Split(" ", "removed")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.Metaspace()])
    ends = [(token, _XLMR_FIRST.index(token)) for token in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    return tokenizer.to_str()


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece's BPE stores no merges: it joins the neighbours that make the best-scoring piece."""
    best_first = sorted(scores, key=lambda piece: -scores[piece])
    halves = ((piece[:cut], piece[cut:]) for piece in best_first for cut in range(1, len(piece)))
    return [(left, right) for left, right in halves if left in scores and right in scores]


def _read_model(path: Path) -> Any:
    """The model, if it is of the kind that the definition reproduces."""
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    schema: Any = sentencepiece_model_pb2
    model = schema.ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except (OSError, DecodeError) as error:
        raise UserError(f"{path} is not a SentencePiece model. Check backbone.tokeniser.") from error
    trainer, normaliser, first = model.trainer_spec, model.normalizer_spec, len(_SENTENCEPIECE_FIRST)
    needs = {
        "be a unigram or BPE model": trainer.model_type in (trainer.UNIGRAM, trainer.BPE),
        "begin with <unk>, <s> and </s>": tuple(piece.piece for piece in model.pieces[:first]) == _SENTENCEPIECE_FIRST,
        "have only ordinary pieces after those": all(piece.type == piece.NORMAL for piece in model.pieces[first:]),
        "split at spaces": trainer.split_by_whitespace and normaliser.remove_extra_whitespaces,
        "mark the start of each word": normaliser.add_dummy_prefix and not trainer.treat_whitespace_as_suffix,
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise UserError(f"{path} cannot serve as backbone.tokeniser: it must {', and '.join(unmet)}.")
    return model
