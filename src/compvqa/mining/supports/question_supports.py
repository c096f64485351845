"""Question support sets (SUPS, section 3.2): paraphrases, filtered, then refilled to M_q."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field, PositiveInt, model_validator

from compvqa.mining.step import Mine, MiningSettings, MiningStep, lists_of
from compvqa.mining.supports.filters import FilterSettings, first_fault
from compvqa.mining.supports.translation import (
    Translator,
    TranslatorSettings,
    back_translate,
    read_translations,
    translation_cost,
)
from compvqa.probing import synonym
from compvqa.sources.cache import Artefact, Missing, build_once, share_left
from compvqa.sources.cache.hashes import sha256
from compvqa.sources.corpus import Corpus
from compvqa.sources.cost import Cost, spread
from compvqa.sources.errors import UserError, some_of
from compvqa.sources.io.files import locate
from compvqa.sources.progress import notice, progress
from compvqa.sources.questions.mined import Texts, TextWriter, read_paraphrases
from compvqa.sources.questions.table import QuestionTable
from compvqa.sources.settings import Text, for_hashing

_SHOWN = 3  # questions of the first shard, and paraphrases of each


class QuestionSupportSettings(MiningSettings):
    # Where paraphrases come from: back-translation by the `translator`, a `file`, or the swaps of the `synonym` probe's
    # `lexicon`, which need no model and no filter.
    source: Literal["translator", "file", "lexicon"] = "translator"
    # For `lexicon` only: the whole list, or its `taught` half, which leaves `synonym_untaught` as a fair test.
    synonyms: Literal["all", "taught"] = "all"
    # The model that translates questions into other languages and back.
    translator: TranslatorSettings = TranslatorSettings()
    file: Text = "paraphrases.jsonl"  # for `file` only: JSON lines, each with a `question` and its `paraphrases`
    # The fraction of distinct training questions that the file may lack; these support only themselves.
    max_missing: float = Field(0.1, ge=0, le=1)
    # Translation stops unless this fraction of its first shard's questions gets a paraphrase past the paper's filters.
    min_usable: Annotated[float, Field(ge=0, le=1)] = 0.25
    size: PositiveInt = 24  # the paraphrases in each support set (the paper's M_q); a smaller set is filled with copies
    filters: FilterSettings = FilterSettings()  # which paraphrases are dropped as bad

    @model_validator(mode="after")
    def _only_a_lexicon_has_halves(self) -> "QuestionSupportSettings":
        if self.synonyms != "all" and self.source != "lexicon":
            raise ValueError(f"synonyms={self.synonyms} needs source=lexicon, since other paraphrases use any word")
        return self


class QuestionSupports(MiningStep):
    """Writes `texts`, `supports` [distinct questions, M_q] into them, and `text_of_row` [rows]."""

    settings_type = QuestionSupportSettings
    settings: QuestionSupportSettings
    _reviewed: Path | None = None  # the folder of the translations that have passed `_review`

    def caveats(self) -> list[str]:
        if self.settings.source == "lexicon":
            return ["The paraphrases are swaps from a list of synonyms. That is our extension."]
        return []

    def taught(self) -> list[str]:
        if self.settings.source != "lexicon":
            return []
        return [self._probe.name, *self._probe.overlaps]

    def fetch(self, root: Path) -> None:
        if self.settings.source == "translator":
            translator = Translator(self.settings.translator)
            _ = translator.loaded, translator.outward.loaded

    def check(self, corpus: Corpus) -> None:
        if self.settings.source == "file":
            self._file(corpus)

    def build(self, mine: Mine) -> Artefact:
        settings = self.settings
        table = mine.corpus.train
        texts, text_of_row = table.distinct_texts()
        if settings.source == "lexicon":
            return self._from_the_lexicon(table, texts, text_of_row)
        filters = self._filters(mine.corpus)
        review = partial(self._review, filters=filters)
        source: dict[str, Any]
        if settings.source == "file":
            paths, read = [self._file(mine.corpus)], read_paraphrases
            source = {"file": sha256(paths[0]), "max_missing": settings.max_missing}
            label = f"the file {paths[0].name}"
        else:
            paths = back_translate(texts, settings.translator, mine.device, review)
            read = partial(read_translations, settings=settings.translator)
            source = {"translator": settings.translator.identity()}
            models = " and ".join(settings.translator.models().values())
            label = f"{models} through {len(settings.translator.languages)} languages"
            if settings.translator.engine == "ctranslate2":
                label += f", on CTranslate2 in {settings.translator.quantisation}"
        if filters.meaning:
            label += ", checked for meaning"

        def write(folder: Path) -> dict[str, Any]:
            if settings.source == "translator":  # one shard, or one for each worker, leaves no chance before
                review(paths[0])
            np.save(folder / "text_of_row.npy", text_of_row)
            records = (record for path in paths for record in read(path))
            report = self._write_filtered(folder, texts, records, filters)
            return {"source": label, **report, "summary": _summary(label, report)}

        key = {
            "questions": table.artefact.fingerprint,
            **source,
            "size": settings.size,
            "filters": for_hashing(filters, exclude={"meaning"}),
        }
        if not filters.meaning:
            return build_once("question_supports", key, write)
        from compvqa.mining.supports import meaning

        return _build_by_rules(key, meaning.source_files(), write)

    def costs(self, mine: Mine, missing: Missing | None) -> list[Cost]:
        settings = self.settings
        texts = mine.corpus.train.distinct_texts()[0]
        if settings.source == "lexicon":
            return [self._lexicon_cost(texts)]
        translated = settings.source == "translator"
        each = len(settings.translator.languages) if translated else settings.size
        filters = self._filters(mine.corpus)

        def filter_some(count: int) -> int:
            for text in spread(texts, count):
                for number in range(each):
                    first_fault(text, f"No {number} {text}", filters)  # it gets as far as the last filter
            return sum(each * len(text) + 4 * settings.size for text in spread(texts, count))

        share = share_left(missing, "translations") if translated else 0.0
        filtering = Cost("filtering paraphrases", len(texts), "questions", lambda: filter_some, is_light=True)
        return [translation_cost(texts, share, settings.translator, mine.device), filtering]

    def table(self, mine: Mine, artefact: Artefact) -> pa.Table:
        """Each distinct training `question`, with the texts of its `supports`."""
        supports = lists_of(Texts(artefact.folder).as_arrow(), artefact.array("supports"))
        return pa.table({"question": mine.corpus.train.column("text").unique(), "supports": supports})

    def check_mined(self, artefact: Artefact) -> None:
        if artefact.report["only_themselves"] == artefact.report["questions"]:
            raise UserError(
                "No question has a usable paraphrase, so there is nothing to train on. "
                "Check the source and the filters under mining.question_supports. "
                "For paraphrases that you trust, or that are not English, set filters.meaning=false there."
            )

    @property
    def _probe(self) -> type[synonym.Synonym]:
        """The one whose swaps the lexicon makes."""
        return synonym.TaughtSynonym if self.settings.synonyms == "taught" else synonym.Synonym

    def _swapped(self, text: str) -> list[str]:
        """No answer is consulted, so that a held-out label cannot shape a set."""
        return [swap.text for swap in synonym.swaps(text, half=self._probe.half)]

    def _from_the_lexicon(self, table: QuestionTable, texts: list[str], text_of_row: np.ndarray) -> Artefact:
        label = "the list of synonyms" if self.settings.synonyms == "all" else "the taught half of the synonyms"

        def write(folder: Path) -> dict[str, Any]:
            np.save(folder / "text_of_row.npy", text_of_row)
            swapped = map(self._swapped, progress(texts, "swapping synonyms", unit=" questions"))
            report = self._write_sets(folder, texts, enumerate(swapped))
            return {"source": label, **report, "summary": _summary(label, report)}

        key = {"questions": table.artefact.fingerprint, **for_hashing(self.settings, include={"size", "synonyms"})}
        return _build_by_rules(key, synonym.source_files(), write)

    def _lexicon_cost(self, texts: list[str]) -> Cost:
        def swap_some(count: int) -> int:
            stored = (self._swapped(text) or [text] for text in spread(texts, count))
            return sum(sum(map(len, members)) + 4 * self.settings.size for members in stored)

        return Cost("swapping synonyms", len(texts), "questions", lambda: swap_some, is_light=True)

    def _file(self, corpus: Corpus) -> Path:
        return locate(self.settings.file, corpus.root, "mining.question_supports.file")

    def _filters(self, corpus: Corpus) -> FilterSettings:
        """With `meaning` decided. A made-up world has synonyms of its own, such as "pony" for any horse."""
        filters = self.settings.filters
        if filters.meaning is not None:
            return filters
        is_made_up = False
        if corpus.settings.stand_in and self.settings.source == "file":
            is_made_up = self._file(corpus).parent == corpus.root
        return filters.model_copy(update={"meaning": not (is_made_up or corpus.predates_meaning)})

    def _review(self, shard: Path, filters: FilterSettings) -> None:
        """Show what the translator makes of a few questions, and stop if the paper's filters leave too little.

        The check of meaning stops nothing, since it drops most of what a small but working translator gives.
        """
        if self._reviewed == shard.parent:
            return
        verdicts = {
            question: {text: _verdict(question, text, filters) for text in candidates}
            for _, question, candidates in read_translations(shard, self.settings.translator)
        }
        usable = sum("kept" in each.values() or "dropped for meaning" in each.values() for each in verdicts.values())
        lines = [f"In the first shard of translations, {usable} of {len(verdicts)} questions have a usable paraphrase."]
        if filters.meaning:
            checked = sum("kept" in each.values() for each in verdicts.values())
            lines.append(f"{checked} have one that also passes the check of meaning (`filters.meaning`).")
        for question in spread(list(verdicts), min(_SHOWN, len(verdicts))):
            shown = list(verdicts[question].items())[:_SHOWN]
            lines += [f"  {question}", *(f"    {text!r}: {verdict}" for text, verdict in shown)]
        if usable < self.settings.min_usable * len(verdicts):
            lines.append(
                f"That is less than {self.settings.min_usable:.0%}, so preparation stops here. Check `translator` and "
                f"`filters` under mining.question_supports, or lower `min_usable` there. The shard is kept: {shard}"
            )
            raise UserError("\n".join(lines))
        notice("\n".join(lines))
        self._reviewed = shard.parent

    def _write_filtered(
        self, folder: Path, texts: list[str], records: Iterable[tuple[str, str, list[str]]], filters: FilterSettings
    ) -> dict[str, Any]:
        counts = Counter[str]()

        def filtered() -> Iterator[tuple[int, list[str]]]:
            for index, candidates in self._candidates(texts, records, counts):
                faults = [first_fault(texts[index], candidate, filters) for candidate in candidates]
                counts.update(filter(None, faults))
                yield index, [candidate for candidate, fault in zip(candidates, faults, strict=True) if not fault]

        report = self._write_sets(folder, texts, filtered())
        dropped = {name: counts[name] for name in filters.names}
        candidates = report["kept"] + sum(dropped.values())
        return {**report, "candidates": candidates, "dropped": dropped, "not_in_source": counts["not_in_source"]}

    def _write_sets(self, folder: Path, texts: list[str], sets: Iterable[tuple[int, list[str]]]) -> dict[str, Any]:
        """`sets` has each distinct question's index, once, with its paraphrases."""
        size = self.settings.size
        report = {"questions": len(texts), "kept": 0, "only_themselves": 0}
        supports = np.lib.format.open_memmap(folder / "supports.npy", "w+", np.int32, (len(texts), size))
        with TextWriter(folder) as writer:
            for index, kept in sets:
                original = texts[index]
                report["kept"] += len(kept)
                if all(text == original for text in kept):
                    report["only_themselves"] += 1
                members = kept or [original]
                places = {text: writer.add(text) for text in dict.fromkeys(members)}
                supports[index] = refill([places[text] for text in members], size, seed=index)
        supports.flush()
        return report

    def _candidates(
        self, texts: list[str], records: Iterable[tuple[str, str, list[str]]], counts: Counter[str]
    ) -> Iterator[tuple[int, list[str]]]:
        """Each distinct question's index, once, with its candidates."""
        waiting: dict[str, list[int]] = {}  # spacing is ignored in matching
        for index, text in enumerate(texts):
            waiting.setdefault(" ".join(text.split()), []).append(index)
        done: dict[str, int] = {}
        for place, question, candidates in progress(records, "filtering paraphrases", total=len(texts)):
            question = " ".join(question.split())
            if question in waiting:
                done[question] = hash(tuple(candidates))
                tidy = [" ".join(candidate.split()) for candidate in candidates]
                yield from ((index, tidy) for index in waiting.pop(question))
            elif question in done and done[question] != hash(tuple(candidates)) and self.settings.source == "file":
                raise UserError(f"{place}: {question!r} was listed before, with other paraphrases. Merge them.")
        if len(waiting) > self.settings.max_missing * len(texts):
            raise UserError(
                f"{self.settings.file} lacks {len(waiting)} of {len(texts)} training questions "
                f"({some_of(map(repr, waiting), 3)}). Is it for other data? To let them support only themselves, "
                "raise mining.question_supports.max_missing."
            )
        counts["not_in_source"] = len(waiting)
        yield from ((index, []) for indices in waiting.values() for index in indices)


def _build_by_rules(key: dict[str, Any], rules: list[Path], write: Callable[[Path], dict[str, Any]]) -> Artefact:
    """Sets that these source files decide. A run knows them by their content, so it resumes after a harmless edit."""

    def with_content(folder: Path) -> dict[str, Any]:
        report = write(folder)
        content = [sha256(folder / name) for name in ("texts.bin", "text_offsets.npy", "supports.npy")]
        return {**report, "content": content}

    made = build_once("question_supports", {**key, "lexicon": list(map(sha256, rules))}, with_content)
    return replace(made, key={**key, "content": made.report["content"]})


def _verdict(original: str, candidate: str, filters: FilterSettings) -> str:
    candidate = " ".join(candidate.split())
    if fault := first_fault(original, candidate, filters):
        return f"dropped for {fault}"
    return "unchanged" if candidate == original else "kept"


def refill(members: list[int], size: int, seed: int) -> np.ndarray:
    """Exactly `size` entries: all members and random copies of them, or a sample if there are too many."""
    rng = np.random.default_rng(seed)
    if len(members) >= size:
        return rng.choice(members, size, replace=False)
    return np.concatenate([members, rng.choice(members, size - len(members))])


def _summary(source: str, report: dict[str, Any]) -> str:
    found = f"{report['kept']} paraphrases"
    if "dropped" in report:
        dropped = ", ".join(f"{count} for {name}" for name, count in report["dropped"].items())
        found = f"kept {report['kept']} of {report['candidates']} paraphrases, dropped {dropped}"
    absent = f" ({report['not_in_source']} are not in the file)" if report.get("not_in_source") else ""
    return (
        f"Question supports from {source}: {found}. "
        f"{report['only_themselves']} of {report['questions']} distinct questions have no paraphrase{absent}."
    )
