"""Questions that a variant fixed or broke, with the photo and the regions of its concept words."""

from collections.abc import Iterator, Mapping
from html import escape
from itertools import chain, cycle, zip_longest
from typing import Any

from compvqa.evaluation.reports.comparison import Comparison
from compvqa.evaluation.reports.example_pictures import BOX_COLOURS, read_examples
from compvqa.evaluation.reports.run_records import FinishedRun

_SHOWN = 3
Example = Mapping[str, Any]


def _side(name: str, example: Example) -> str:
    boxes, taken = [], list[list[float]]()
    for word, colour in zip(example["grounding"], cycle(BOX_COLOURS), strict=False):
        x1, y1, x2, y2 = word["box"]
        place = f"left:{x1:.1%};top:{y1:.1%};width:{x2 - x1:.1%};height:{y2 - y1:.1%};border-color:{colour}"
        label = f'<b style="background:{colour};top:{13 * taken.count(word["box"])}px">{escape(word["word"])}</b>'
        boxes.append(f'<div class="box" style="{place}">{label}</div>')
        taken.append(word["box"])
    thumbnail = example["thumbnail"]
    picture = f'<img alt="" src="data:image/jpeg;base64,{escape(thumbnail)}">' if thumbnail else ""
    photo = f'<div class="photo{"" if thumbnail else " none"}">{picture}{"".join(boxes)}</div>'
    return f'<div class="side">{photo}{escape(name)}: <b>{escape(example["prediction"])}</b></div>'


def _changes(baseline: FinishedRun, run: FinishedRun, split: str) -> Iterator[tuple[bool, str]]:
    """For each sampled question whose score differs: whether it rose, and its card."""
    before = {(each["id"], each["image_id"], each["text"]): each for each in read_examples(baseline.path, split)}
    for new in read_examples(run.path, split):
        old = before.get((new["id"], new["image_id"], new["text"]))
        if old and None not in (old["score"], new["score"]) and old["score"] != new["score"]:
            caption = f'{escape(new["text"])} <span class="quiet">{escape(new["truth"])} ({escape(split)})</span>'
            sides = _side(baseline.variant, old) + _side(run.variant, new)
            yield (
                new["score"] > old["score"],
                f'<figure class="example"><figcaption>{caption}</figcaption>{sides}</figure>',
            )


def fixed_and_broken(comparison: Comparison) -> str:
    """For each variant's first seed, against the baseline's run with the same seed and hold-out."""
    runs, blocks = {(run.variant, run.holdout, run.seed): run for run in comparison.runs}, list[str]()
    for variant, baseline in comparison.against.items():
        pairs: dict[str | None, tuple[FinishedRun, FinishedRun]] = {}
        for (name, holdout, seed), run in runs.items():
            if name == variant != baseline and (baseline, holdout, seed) in runs:
                pairs.setdefault(holdout, (runs[baseline, holdout, seed], run))
        per_split = [
            list(_changes(old, new, path.name.removesuffix(".examples.json")))
            for holdout, (old, new) in pairs.items()
            for path in sorted((new.path / "records").glob(f"{'novel' if holdout else '*'}.examples.json"))
        ]
        if changes := list(filter(None, chain.from_iterable(zip_longest(*per_split)))):
            fixed, broken = ([card for rose, card in changes if rose == wanted] for wanted in (True, False))
            title = escape(f"{variant}: {len(fixed)} fixed and {len(broken)} broken in the sample")
            cards = "".join(
                f"<h3>{head}</h3>{''.join(each[:_SHOWN])}"
                for head, each in (("Fixed", fixed), ("Broken", broken))
                if each
            )
            blocks.append(f"<details{'' if blocks else ' open'}><summary>{title}</summary>{cards}</details>")
    intro = "One seed, on a sample that all runs share. A box is the region most similar to its word after fusion."
    return f'<p class="quiet">{intro}</p>{"".join(blocks)}' if blocks else ""
