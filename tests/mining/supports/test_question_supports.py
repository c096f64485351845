import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest

from compvqa.mining import Mine
from compvqa.mining.supports import translation
from compvqa.mining.supports.translation import Translator, TranslatorSettings, back_translate
from compvqa.run.preparation import checked_corpus, mine
from compvqa.sources.errors import UserError
from compvqa.sources.questions.mined import Texts
from helpers import dump, on_root, small
from small_models import saved_mbart

UNCHECKED = "mining.question_supports.filters.meaning=false"


def mined(*overrides):
    experiment = small("gqa_lxmert_sups", "regularisers.sups.modality=question", *overrides)
    return mine(experiment, checked_corpus(experiment)).mined["question_supports"]


def support_sets(artefact):
    texts, supports = Texts(artefact.folder), artefact.array("supports")
    return [[texts[index] for index in supports[row]] for row in artefact.array("text_of_row")]


@pytest.fixture
def three_questions(toy_copy):
    texts = ["Is it a dog?", "Is it a cat?", "Is it a dog?", "Is it a bus?"]
    rows = {f"q{i}": {"imageId": "1000000", "question": text, "answer": "no"} for i, text in enumerate(texts)}
    dump(toy_copy / "train_balanced_questions.json", rows)

    def write(**paraphrases):
        lines = (
            json.dumps({"question": f"Is it a {noun}?", "paraphrases": each}) for noun, each in paraphrases.items()
        )
        (toy_copy / "paraphrases.jsonl").write_text("\n".join(lines))
        return on_root(toy_copy)

    return write


def test_sets_are_filtered_refilled_and_reported(three_questions):
    dog = ["Is it a puppy?", "Is that a hound?", "Dog?", "Is it a a dog?"]
    artefact = mined(
        *three_questions(dog=dog, cat=["is it a cat"], bus=["Is it a bus?"], other=["Ignored?"]), UNCHECKED
    )
    sets = support_sets(artefact)
    assert [len(members) for members in sets] == [24] * 4
    assert [set(members) for members in sets] == [set(dog[:2]), {"Is it a cat?"}, set(dog[:2]), {"Is it a bus?"}]
    assert artefact.report["dropped"] == {"length": 1, "repetition": 1, "syntax": 1}
    assert [artefact.report[name] for name in ("questions", "kept", "only_themselves")] == [3, 3, 2]


def test_the_source_and_the_filters_are_part_of_the_key(three_questions):
    root = [*three_questions(dog=[], cat=["Is it a kitten?"], bus=[]), UNCHECKED]
    first, stricter = mined(*root), mined(*root, "mining.question_supports.filters.length_slack=0")
    three_questions(dog=["Is it a puppy?"], cat=[], bus=[])
    assert len({first.folder, stricter.folder, mined(*root).folder}) == 3


def test_a_source_without_one_usable_paraphrase_is_refused_also_from_the_cache(three_questions):
    root = three_questions(dog=["Is it a dog?"], cat=["cat " * 40], bus=[])
    for _ in range(2):
        with pytest.raises(UserError, match="No question has a usable paraphrase"):
            mined(*root)


@pytest.mark.parametrize(
    ("synonyms", "swapped", "taught"),
    [
        ("all", {"Is the big sofa red?", "Is the large couch red?"}, {"synonym", "synonym_taught", "synonym_untaught"}),
        ("taught", {"Is the large couch red?"}, {"synonym", "synonym_taught"}),
    ],
)
def test_the_lexicon_swaps_synonyms_and_says_which_probes_it_teaches(toy_copy, synonyms, swapped, taught):
    texts = ["Is the large sofa red?", "Is it a bus?"]
    rows = {f"q{i}": {"imageId": "1000000", "question": text, "answer": "no"} for i, text in enumerate(texts)}
    dump(toy_copy / "train_balanced_questions.json", rows)
    (toy_copy / "paraphrases.jsonl").unlink()
    overrides = ["regularisers.sups.modality=question", f"mining.question_supports.synonyms={synonyms}"]
    experiment = small("gqa_lxmert_sups_lexicon", *on_root(toy_copy), *overrides)
    artefact = mine(experiment, checked_corpus(experiment)).mined["question_supports"]
    assert list(map(set, support_sets(artefact))) == [swapped, {"Is it a bus?"}]
    assert "1 of 2 distinct questions have no paraphrase" in artefact.report["summary"]
    assert set(experiment.mining["question_supports"].taught()) == taught


def test_only_the_lexicon_can_keep_to_half_of_the_synonyms():
    with pytest.raises(UserError, match="needs source=lexicon"):
        small("gqa_lxmert_sups", "mining.question_supports.synonyms=taught")


def test_a_file_for_other_questions_is_refused(three_questions):
    root = [*three_questions(dog=["Is it a puppy?"], cat=[]), UNCHECKED]
    with pytest.raises(UserError, match=r"lacks 1 of 3 training questions \('Is it a bus\?'\)"):
        mined(*root)
    assert mined(*root, "mining.question_supports.max_missing=0.5").report["not_in_source"] == 1


def test_distinct_questions_are_translated_once_and_an_interrupted_job_resumes(
    three_questions, cold_cache, monkeypatch
):
    calls = []

    def round_trips(self, texts):
        calls.append(list(texts))
        if len(calls) == 2:
            raise KeyboardInterrupt
        return [[text.replace("it", "this")] for text in texts]

    monkeypatch.setattr(translation.Translator, "round_trips", round_trips)
    settings = [*three_questions(), "mining.question_supports={source: translator, translator: {shard_size: 2}}"]
    settings.append(UNCHECKED)
    with pytest.raises(KeyboardInterrupt):
        mined(*settings)
    assert support_sets(mined(*settings))[3][0] == "Is this a bus?"
    assert "through 24 languages" in mined(*settings, "mining.question_supports.size=12").report["source"]
    assert calls == [["Is it a dog?", "Is it a cat?"], ["Is it a bus?"], ["Is it a bus?"]]


TRANSLATED = ["mining.question_supports={source: translator, translator: {shard_size: 10}}", UNCHECKED]


def translate_by(monkeypatch, reword):
    """Gives the list of the shards' questions that are translated from here on."""
    calls = []

    def round_trips(self, texts):
        calls.append(list(texts))
        return reword(texts)

    monkeypatch.setattr(translation.Translator, "round_trips", round_trips)
    return calls


@pytest.mark.parametrize("source", ["file", "translator"])
def test_by_default_a_paraphrase_must_ask_the_same(toy_copy, cold_cache, monkeypatch, capsys, source):
    cup, sofa, request = "Is the cup left of the plate?", "What color is the sofa?", "Tell me the color of the sofa."
    offered = {
        cup: ["Is the cup not left of the plate?", "Is the plate left of the cup?"],
        sofa: ["What color is the table?", request],
    }
    rows = {f"q{i}": {"imageId": "1000000", "question": text, "answer": "no"} for i, text in enumerate(offered)}
    dump(toy_copy / "train_balanced_questions.json", rows)
    lines = (json.dumps({"question": text, "paraphrases": each}) for text, each in offered.items())
    (toy_copy / "paraphrases.jsonl").write_text("\n".join(lines))
    translate_by(monkeypatch, lambda texts: [offered[text] for text in texts])
    artefact = mined(*on_root(toy_copy), f"mining.question_supports={{source: {source}, min_usable: 1}}")
    assert [set(members) for members in support_sets(artefact)] == [{cup}, {request}]
    shown = capsys.readouterr().err
    assert "checked for meaning: kept 1 of 4" in shown and "0 for syntax, 3 for meaning" in shown
    assert ("1 have one that also passes the check of meaning" in shown) == (source == "translator")


def test_only_the_toy_worlds_own_file_is_trusted(toy_copy):
    def has_ponies(artefact):
        return any("pony" in text for members in support_sets(artefact) for text in members)

    assert has_ponies(mined()) and mined().folder == mined(UNCHECKED).folder
    assert not has_ponies(mined("mining.question_supports.filters.meaning=true"))
    assert not has_ponies(mined(f"mining.question_supports.file={toy_copy}/paraphrases.jsonl"))


def test_translation_stops_after_a_poor_first_shard_and_keeps_it(cold_cache, monkeypatch):
    def one_is_usable(texts):
        return [[f"So {texts[0]}"], *([text, "Was?"] for text in texts[1:])]

    calls = translate_by(monkeypatch, one_is_usable)
    for _ in range(2):
        with pytest.raises(UserError, match=r"(?s)1 of 10 questions.*unchanged.*'Was\?': dropped for length.*25%"):
            mined(*TRANSLATED)
    assert len(calls) == 1
    report = mined(*TRANSLATED, "mining.question_supports.min_usable=0.1").report
    assert len(calls) > 3 and sum(map(len, calls)) == report["questions"]


def test_each_worker_translates_one_poor_shard_at_most(cold_cache, monkeypatch):
    together = Barrier(2, timeout=20)

    def nonsense(texts):
        together.wait()
        return [["Was?"] for _ in texts]

    calls = translate_by(monkeypatch, nonsense)
    experiments = [small("gqa_lxmert_sups", *TRANSLATED) for _ in range(2)]
    work = Mine(checked_corpus(experiments[0]))
    with ThreadPoolExecutor(2) as pool:
        workers = [pool.submit(each.mining["question_supports"].build, work) for each in experiments]
    assert all("0 of 10 questions" in str(worker.exception()) for worker in workers)
    assert len(calls) == 2 and calls[0] != calls[1]


def test_paraphrases_are_shown_once_and_a_stored_language_code_is_dropped(cold_cache, monkeypatch, capsys):
    calls = translate_by(monkeypatch, lambda texts: [[f"en_XX So {text}"] for text in texts])
    assert mined(*TRANSLATED).report["only_themselves"] == 0
    shown = capsys.readouterr().err
    assert shown.count("10 of 10 questions") == 1 and f"'So {calls[0][0]}': kept" in shown


@pytest.fixture(scope="module")
def small_mbart(tmp_path_factory):
    return saved_mbart(tmp_path_factory.mktemp("mbart"))


def test_mbart_goes_out_and_back_through_24_language_codes(small_mbart, monkeypatch):
    translator = Translator(TranslatorSettings(model=small_mbart, beams=2, max_tokens=5))
    tokenizer, model = translator.loaded
    legs, generate = [], model.generate

    def watched(**inputs):
        outputs = generate(**inputs)
        legs.append(tuple(tokenizer.convert_ids_to_tokens([inputs["input_ids"][0, 0], outputs[0, 1]])))
        return outputs

    monkeypatch.setattr(model, "generate", watched)
    assert [len(versions) for versions in translator.round_trips(["Is it a dog?", "Is it?"])] == [24, 24]
    assert len({target for _, target in legs[::2]}) == 24
    assert legs[:4] == [("en_XX", "ar_AR"), ("ar_AR", "en_XX"), ("en_XX", "cs_CZ"), ("cs_CZ", "en_XX")]


def test_language_codes_are_dropped_whatever_the_tokenisers_files_say(small_mbart, tmp_path):
    folder = shutil.copytree(small_mbart, tmp_path / "mbart")
    config, vocabulary = (json.loads((folder / f"tokenizer{name}.json").read_text()) for name in ("_config", ""))
    del config["extra_special_tokens"]
    dump(folder / "tokenizer_config.json", config | {"additional_special_tokens": None})
    vocabulary["added_tokens"] = [token for token in vocabulary["added_tokens"] if "_" not in token["content"]]
    dump(folder / "tokenizer.json", vocabulary)
    usual, odd = (Translator(TranslatorSettings(model=str(name), max_tokens=5)) for name in (small_mbart, folder))
    assert odd.translate(["Is it?"], "de_DE", "en_XX") == usual.translate(["Is it?"], "de_DE", "en_XX") != [""]


def test_an_unknown_language_is_refused(small_mbart):
    with pytest.raises(UserError, match="no language code de_XX"):
        Translator(TranslatorSettings(model=small_mbart, languages=["de_XX"])).round_trips(["Is it?"])


def test_a_real_translator_gives_english_back_in_order():
    prompted = {"english": "English", "languages": ["German"], "prompt": "Translate {source} to {target}: {text}"}
    settings = TranslatorSettings(model="google/flan-t5-small", beams=1, **prompted)
    (shard,) = back_translate(["What is the name of the woman in the house?", "Where is the man?"], settings, "cpu")
    first, second = (json.loads(line)["paraphrases"][0].lower() for line in shard.read_text().splitlines())
    assert "house" in first
    assert "where" in second


def test_an_outward_model_takes_only_the_way_out_and_is_part_of_the_key(monkeypatch):
    def load(kind, name, key):
        return SimpleNamespace(name=name, key=key), {}

    def generate(tokenizer, model, texts, *options):
        legs.append((model.name, model.key.rpartition(".")[2], texts[0].partition(":")[0]))
        return tokenizer(texts)["input_ids"]

    legs = []
    monkeypatch.setattr(translation, "load_pretrained", load)
    monkeypatch.setattr(translation, "placed", lambda model, device: model)
    monkeypatch.setattr(translation, "_generate", generate)
    prompted = {"english": "English", "languages": ["German"], "prompt": "{source} to {target}: {text}"}
    one = TranslatorSettings(model="google/flan-t5-small", **prompted)
    two = one.model_copy(update={"outward_model": "google-t5/t5-small"})
    Translator(two).round_trips(["Is it?"])
    assert legs == [
        ("google-t5/t5-small", "outward_model", "English to German"),
        ("google/flan-t5-small", "model", "German to English"),
    ]
    assert two.identity().keys() - one.identity().keys() == {"outward_model"}


def test_real_paraphrases_meet_every_filter(samples):
    root = [*on_root(samples / "gqa-mini"), "data.features.files=[]", "data.features.extractor=null"]
    report = mined(*root).report
    assert report["not_in_source"] == 0
    assert report["candidates"] == 2 * report["questions"] == report["kept"] + sum(report["dropped"].values())
    assert min(report["dropped"].values()) > 50
    assert report["questions"] / 2 < report["only_themselves"] < report["questions"] * 0.9


def test_ctranslate2_translates_as_transformers_does(small_mbart):
    texts = ["What is the name of the woman in the house?", "Where is the man?"]
    prompted = {"model": "google/flan-t5-small", "prompt": "Translate {source} to {target}: {text}"}
    for settings, languages in ((prompted, ("English", "German")), ({"model": small_mbart}, ("en_XX", "de_DE"))):
        plain, fast = (
            TranslatorSettings(**settings, beams=1, max_tokens=24, engine=engine, quantisation="float32")
            for engine in ("transformers", "ctranslate2")
        )
        expected = Translator(plain).translate(texts, *languages)
        assert all(expected)
        assert [text[:15] for text in Translator(fast).translate(texts, *languages)] == [text[:15] for text in expected]
        assert plain.identity() != fast.identity()
