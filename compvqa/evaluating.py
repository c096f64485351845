"""`compvqa eval`: score a finished run, or an experiment's initial weights."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from compvqa.config import Experiment, check_experiment
from compvqa.configuration.compose import parse_overrides
from compvqa.configuration.keys import essential
from compvqa.datamodules import VqaDataModule
from compvqa.launch.trainer import build_trainer
from compvqa.lightning_modules import Backbone, VqaModule
from compvqa.lightning_modules.checkpoint_format import SECTION, read_checkpoint
from compvqa.preparation import (
    check_features,
    checked_corpus,
    initial_backbone,
    look_up_words,
    on_local_disk,
    photo_extractor,
)
from compvqa.run.answering import EvaluationProgress, run_model
from compvqa.run.folder import RunFolder
from compvqa.run.restoring import checkpoint_facts, restored_backbone
from compvqa.run.results import mined_concepts, write_results
from compvqa.run.zero_shot import zero_shot_outputs
from compvqa.sources.cache import digest
from compvqa.sources.corpus import Corpus, open_corpus
from compvqa.sources.errors import UserError, some_of
from compvqa.sources.progress import launcher_rank, notice

# The checkpoint fixes these, so an override would be recorded and have no effect.
_TRAINED = """
    seed preset backbone. regularisers. optimiser. mining. auxiliary.
    data.answers. data.set_aside data.holdout data.concept_groups
"""
_ONE_DEVICE = ("trainer.devices=1", "trainer.num_nodes=1", "trainer.accelerator=auto", "data.features.stage_to=null")


def evaluate_run(path: Path, overrides: Sequence[str] = ()) -> RunFolder:
    """Score the checkpoint that the run reports. Returns the folder that holds the results.

    That is the run's own if data and settings are the run's. Any other evaluation goes under `evals/`,
    or to `run_dir`, and leaves the run's results as they are.
    """
    run = RunFolder(path)
    if not run.finished:
        raise UserError(f"{path} is not a finished run. To finish it, run its training command again.")
    trained, experiment = run.experiment(), run.experiment(("run_dir=null", *_ONE_DEVICE, *overrides))
    if not trained.config.trainer.trains:
        return evaluate_initial_weights(experiment)
    before, now = essential(trained.flat()), essential(experiment.flat())
    changed = sorted(key for key in {*before, *now} if before.get(key) != now.get(key) and key != "data.root")
    own = (f"data.{key}" for kind in trained.config.data.plugin_classes() for key in kind.fixed_by_training)
    trained_keys = (*_TRAINED.split(), *own)
    if fixed := [key for key in changed if key.startswith(trained_keys)]:
        raise UserError(f"Training fixed {some_of(fixed)}, so an evaluation cannot change it.")

    # The run's own choice stands unless it is overridden: val may not be among the splits now.
    chosen = experiment if "checkpoint" in parse_overrides(overrides) else trained
    checkpoint = read_checkpoint(run.checkpoints / f"{chosen.reported_checkpoint}.ckpt")
    backbone = restored_backbone(checkpoint)
    corpus = open_corpus(
        experiment.config.data, training=False, answers=backbone.blueprint.answers, extract=photo_extractor(experiment)
    )
    check_features(checkpoint[SECTION]["features"], corpus, path)
    manifest, fingerprints = run.manifest(), corpus.fingerprints()
    same = not changed and fingerprints.items() <= manifest["data"].items()
    if experiment.config.run_dir and experiment.run_dir().resolve() != path.resolve():
        target = RunFolder(experiment.run_dir())
    else:
        target = run if same else RunFolder(path / "evals" / digest([now, fingerprints, manifest["steps"]])[:8])
    facts = checkpoint_facts(trained, chosen.reported_checkpoint, checkpoint, manifest["sources"])
    _evaluate(experiment, backbone, corpus, target, facts, manifest["mining"], in_place=target is run)
    return target


def evaluate_initial_weights(experiment: Experiment) -> RunFolder:
    """Score the weights that the experiment starts from, without training. Returns the folder of the results."""
    values = experiment.config.model_dump()
    values["trainer"]["max_epochs"] = 0
    experiment = check_experiment({**values, "regularisers": {}})
    corpus = checked_corpus(experiment)
    target = RunFolder(experiment.run_dir("initial"))
    facts: dict[str, Any] = {"checkpoint": "initial", "selected_on": None, "step": 0, "sources": {}}
    backbone = initial_backbone(experiment, corpus) if issubclass(experiment.backbone_class, Backbone) else None
    if backbone and experiment.backbone_settings.pretrained is None:
        notice("Scoring random weights, as this experiment has no others. Name a trained run by its folder.")
    _evaluate(experiment, backbone, corpus, target, facts, {}, in_place=False)
    return target


def _evaluate(
    experiment: Experiment,
    backbone: Backbone | None,
    corpus: Corpus,
    target: RunFolder,
    facts: Any,
    mining: Any,
    in_place: bool,
) -> None:
    config, first_rank = experiment.config, launcher_rank() == 0
    if not in_place and target.checkpoints.exists():
        raise UserError(f"{target.path} holds a trained run, whose results would be lost. Choose another run_dir.")
    with target.owned() if first_rank else nullcontext():
        if backbone is None:
            outputs, stated = zero_shot_outputs(experiment, corpus)
            facts = facts | stated
        else:
            look_up_words(backbone, corpus, {})
            trainer = build_trainer(config, callbacks=[EvaluationProgress()])
            module = VqaModule(backbone, corpus.store.identity, config.optimiser)
            data = VqaDataModule(on_local_disk(corpus), config.data, backbone.tokeniser)
            outputs = run_model(trainer, module, data, mined_concepts(mining))
        if first_rank:
            if not in_place:
                target.begin(
                    experiment, corpus.fingerprints(), steps=facts["step"], sources=facts["sources"], mining=mining
                )
            write_results(target, experiment, corpus, outputs, facts)
            target.update(finished=True)
