"""Back-translation of distinct questions, in shards that survive interruption and spread over processes.

The translator runs on transformers, or on CTranslate2, which is an optional extra.
"""

import ctypes
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Literal

import torch
from pydantic import Field, PositiveInt, model_validator

from compvqa.gpus import has_bf16
from compvqa.migrations.cache import without_language_code
from compvqa.mining.batching import Batches, placed
from compvqa.sources.cache import build_once, run_shards
from compvqa.sources.cost import Cost, Run, spread
from compvqa.sources.errors import UserError, some_of
from compvqa.sources.fingerprints import model_fingerprint, texts_fingerprint
from compvqa.sources.io.hub import load_pretrained, loading_model
from compvqa.sources.progress import progress
from compvqa.sources.questions.mined import read_paraphrases
from compvqa.sources.settings import Settings, Text, for_hashing

# The languages of the original mBART, less English: exactly the 24 that the SUPS paper counts.
_MBART_LANGUAGES = """
    ar_AR cs_CZ de_DE es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ
    ko_KR lt_LT lv_LV my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN
"""
MODEL_KEY = "mining.question_supports.translator.model"
CUBLAS = "libcublas.so.12"


class TranslatorSettings(Settings):
    model: Text = "facebook/mbart-large-50-many-to-many-mmt"  # a sequence-to-sequence model, by hub name or folder
    # A model that translates out of English, which leaves `model` only the way back; null for `model` itself.
    outward_model: Text | None = None
    english: str = "en_XX"  # the model's code for English, or its name in `prompt`
    # The languages to translate through; each gives one paraphrase.
    languages: list[str] = Field(_MBART_LANGUAGES.split(), min_length=1)
    # For a model without language codes: its input, which must hold `{text}` and may hold `{source}` and `{target}`.
    prompt: str | None = None
    # The library that runs the model; `ctranslate2` needs the `translate` extra.
    engine: Literal["transformers", "ctranslate2"] = "transformers"
    # For `ctranslate2` only: the type that the weights are converted to.
    quantisation: Literal["int8", "float16", "float32"] = "int8"
    beams: PositiveInt = 5  # the width of the beam search
    max_tokens: PositiveInt = 64  # the most tokens in a translation
    batch_size: PositiveInt = 64  # texts translated at a time; on a GPU, for each 8 GB of free memory
    shard_size: PositiveInt = 1024  # questions per shard; finished shards survive an interruption

    @model_validator(mode="after")
    def _prompt_has_text(self) -> "TranslatorSettings":
        try:
            if self.prompt is not None and "\0" not in self.prompt.format(source="", target="", text="\0"):
                raise KeyError("text")
        except (KeyError, IndexError) as error:
            raise ValueError("prompt must hold {text}, and may hold {source} and {target}") from error
        return self

    def identity(self) -> dict[str, Any]:
        """What decides the translations."""
        unused = {"batch_size", "shard_size"}
        if self.engine == "transformers":
            unused.add("quantisation")
        models = {key: model_fingerprint(name) for key, name in self.models().items()}
        return for_hashing(self, exclude=unused) | models

    def models(self) -> dict[str, str]:
        """Each model's name, by its setting."""
        if self.outward_model:
            return {"model": self.model, "outward_model": self.outward_model}
        return {"model": self.model}


class Translator:
    def __init__(self, settings: TranslatorSettings, device: str = "cpu", setting: str = "model") -> None:
        self._settings, self._device, self._setting = settings, device, setting

    @cached_property
    def outward(self) -> "Translator":
        """What translates out of English."""
        return Translator(self._settings, self._device, "outward_model") if self._settings.outward_model else self

    @cached_property
    def loaded(self) -> tuple[Any, Any]:
        """The tokeniser and the model."""
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        settings = self._settings
        name = settings.models()[self._setting]
        key = f"mining.question_supports.translator.{self._setting}"
        with loading_model(name, key):
            tokenizer = AutoTokenizer.from_pretrained(name)
            if settings.engine == "ctranslate2":
                model = load_converted(name, settings.quantisation, self._device, key)
            else:
                model = placed(load_pretrained(AutoModelForSeq2SeqLM, name, key)[0], self._device)
        codes = [] if settings.prompt else [settings.english, *settings.languages]
        if unknown := [code for code in codes if tokenizer.convert_tokens_to_ids(code) == tokenizer.unk_token_id]:
            raise UserError(
                f"{name} has no language code {some_of(unknown)}. Under "
                "mining.question_supports.translator, correct `languages`, or set `prompt` for a model without codes."
            )
        return tokenizer, model

    def translate(self, texts: Sequence[str], source: str, target: str) -> list[str]:
        settings = self._settings
        tokenizer, model = self.loaded
        if settings.prompt:
            texts = [settings.prompt.format(source=source, target=target, text=text) for text in texts]
        else:
            tokenizer.src_lang = source
        first_token = None if settings.prompt else target
        generate = generate_converted if settings.engine == "ctranslate2" else _generate
        special = set(tokenizer.all_special_ids)  # with some tokeniser files, decoding alone keeps the language codes

        def run(batch: list[str]) -> list[str]:
            outputs = generate(tokenizer, model, batch, first_token, settings.beams, settings.max_tokens)
            words = [[token for token in output if token not in special] for output in outputs]
            return [text.strip() for text in tokenizer.batch_decode(words, skip_special_tokens=True)]

        return self._batches.map(run, texts, key=len)

    @cached_property
    def _batches(self) -> Batches:
        return Batches(self._settings.batch_size, self._device)

    def round_trips(self, texts: Sequence[str]) -> list[list[str]]:
        """For each text, its way back from each language."""
        english = self._settings.english
        trips = [
            self.translate(self.outward.translate(texts, english, language), language, english)
            for language in progress(self._settings.languages, "languages", leave=False)
        ]
        return [list(versions) for versions in zip(*trips, strict=True)]


def _generate(tokenizer: Any, model: Any, texts: list[str], first_token: str | None, beams: int, limit: int) -> Any:
    forced = {"forced_bos_token_id": tokenizer.convert_tokens_to_ids(first_token)} if first_token else {}
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
    return model.generate(**inputs, num_beams=beams, do_sample=False, max_length=limit, **forced).tolist()


def back_translate(
    texts: Sequence[str], settings: TranslatorSettings, device: str, review: Callable[[Path], None] = lambda shard: None
) -> list[Path]:
    """Paraphrase files that cover `texts`, unfiltered, so that new thresholds need no new translation.

    Args:
        review: is shown the first file before the others are translated.
    """
    translator = Translator(settings, device)
    size = settings.shard_size

    def write(index: int, file: BinaryIO) -> None:
        shard = texts[index * size : (index + 1) * size]
        for text, versions in zip(shard, translator.round_trips(shard), strict=True):
            file.write(json.dumps({"question": text, "paraphrases": versions}).encode() + b"\n")

    key = {"texts": texts_fingerprint(texts), "translator": settings.identity(), "shard_size": size}
    return run_shards("translations", key, math.ceil(len(texts) / size), ".jsonl", write, review)


def read_translations(shard: Path, settings: TranslatorSettings) -> Iterator[tuple[str, str, list[str]]]:
    """As `read_paraphrases`, for a shard of `back_translate`."""
    code = "" if settings.prompt else settings.english
    for place, question, versions in read_paraphrases(shard):
        yield place, question, [without_language_code(text, code) for text in versions]


def translation_cost(texts: Sequence[str], share: float, settings: TranslatorSettings, device: str) -> Cost:
    """Of that share of `texts`. The trial goes through one language."""

    def trial() -> Run:
        translator = Translator(settings.model_copy(update={"languages": settings.languages[:1]}), device)
        return lambda count: sum(len(trip) + 4 for (trip,) in translator.round_trips(spread(texts, count)))

    left = round(share * len(texts))
    return Cost(
        f"translating with {settings.model}",
        left * len(settings.languages),
        "round trips",
        trial,
        models=tuple(settings.models().values()),
        shards=math.ceil(left / settings.shard_size),
        shorter=(
            "Import a colleague's cache, or add the part quick_supports, as gqa_lxmert_sups_quick does; "
            "that needs `pip install '.[translate]'`. mining.question_supports.source=lexicon translates nothing."
        ),
        most_in_trial=min(settings.shard_size, len(texts)),
        check_for_gpu=load_cublas if settings.engine == "ctranslate2" else None,
    )


def load_converted(name: str, quantisation: str, device: str, key: str = MODEL_KEY) -> Any:
    """The translator on CTranslate2. The model is converted once, into the cache."""
    try:
        import ctranslate2
    except ImportError as error:
        raise UserError("translator.engine=ctranslate2 needs that package: pip install '.[translate]'.") from error

    class Converter(ctranslate2.converters.TransformersConverter):
        def load_model(self, model_class: Any, model_name_or_path: str, **options: Any) -> Any:
            model, _ = load_pretrained(model_class, model_name_or_path, key, **options)
            config = model.config
            if config.model_type == "mbart":  # the converter reads both from keys that only older configs have
                config.normalize_before = True
                if config.decoder_start_token_id == config.eos_token_id:
                    config.tokenizer_class = "MBart50Tokenizer"
            return model

        def load_tokenizer(self, *arguments: Any, **options: Any) -> Any:
            tokenizer = super().load_tokenizer(*arguments, **options)
            tokenizer.bos_token = tokenizer.bos_token or tokenizer.cls_token  # mBART-50's names none
            return tokenizer

    def convert(folder: Path) -> dict[str, Any]:
        Converter(name).convert(str(folder), quantization=quantisation, force=True)
        return {"version": ctranslate2.__version__}

    place = torch.device(device)
    if place.type == "cuda":
        load_cublas()
    converted = build_once("translators", {"model": model_fingerprint(name), "quantisation": quantisation}, convert)
    threads = torch.get_num_threads()
    compute_type = "int8_bfloat16" if quantisation == "int8" and has_bf16(device) else "default"
    return ctranslate2.Translator(
        str(converted.folder),
        place.type,
        device_index=place.index or 0,
        compute_type=compute_type,
        intra_threads=threads,
    )


def load_cublas() -> None:
    """CTranslate2 looks for cuBLAS 12 by name at its first product. torch brings another, and pip's is on no path."""
    in_wheels = [path for folder in sys.path for path in Path(folder).glob(f"nvidia/cublas/lib/{CUBLAS}")]
    for library in (*in_wheels, CUBLAS):
        with suppress(OSError):
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
            return
    raise UserError(f"On a GPU, translator.engine=ctranslate2 needs {CUBLAS}: pip install '.[translate]'.")


def generate_converted(
    tokenizer: Any, model: Any, texts: list[str], first_token: str | None, beams: int, limit: int
) -> list[list[int]]:
    results = model.translate_batch(
        [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts)["input_ids"]],
        target_prefix=[[first_token]] * len(texts) if first_token else None,
        beam_size=beams,
        max_decoding_length=limit - 1,  # transformers counts the decoder's start token
    )
    return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
