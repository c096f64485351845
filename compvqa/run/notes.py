"""What a reader must know before quoting an entry of `metrics.json`."""

from collections.abc import Iterator

from compvqa.config import Experiment
from compvqa.evaluation.benchmarks import Benchmark
from compvqa.lightning_modules import Backbone
from compvqa.sources.questions.holdout import MIN_TEST, HoldOut


def notes_on_the_run(experiment: Experiment, entry: str) -> Iterator[str]:
    config = experiment.config
    yield from (note for regulariser in experiment.regularisers for note in regulariser.caveats())
    if stand_in := config.data.stand_in:
        yield from stand_in.notes(entry)
    elif config.preset and issubclass(experiment.backbone_class, Backbone):
        yield f"preset={config.preset} is a small model from random weights: no reproduction of a paper."
    yield from config.data.data_set.notes(entry)


def notes_on_the_data(
    experiment: Experiment, entry: str, benchmark: Benchmark | None, extractor: str, holdout: HoldOut | None
) -> Iterator[str]:
    """`benchmark` is the one that the entry belongs to, and `extractor` what made the features."""
    data, pretrained = experiment.config.data, experiment.backbone_settings.pretrained
    source = (
        benchmark.based_on if benchmark else "val" if entry == "novel" else data.origin_of(entry).removesuffix("_all")
    )
    if data.set_aside and entry in ("val", "novel"):
        source = data.train
        yield f"val is not the official split, but {data.set_aside:.0%} of the training images."
    if pretrained and f"{data.name}/{source}" in pretrained.seen:
        yield f"{pretrained.weights} was trained on {source} questions, so the {entry} score is inflated."
    if entry == "novel" and pretrained and f"{data.name}/train" in pretrained.seen:
        yield f"{pretrained.weights} was trained on the held-out labels, so this split is not novel to it."
    if extractor.startswith(("timm:", "detector:")):
        yield f"The features were extracted from photos ({extractor}), and are not the papers'."
    if entry == "novel" and holdout:
        yield "val contains novel, so no checkpoint was selected: the last one is reported."
        if len(holdout.novel_rows) < MIN_TEST:
            yield f"novel has {len(holdout.novel_rows)} questions; the paper's minimum is {MIN_TEST}."
        if not data.data_set.has_concept_labels:
            yield "The hold-out follows compvqa's rules, so it is not the paper's exact split."
    if data.shuffle_images:
        yield "The images were shuffled among the questions, as a control."
