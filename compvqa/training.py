"""`compvqa train`: start or resume a run, then evaluate it."""

from contextlib import nullcontext
from typing import Any

import torch

from compvqa.callbacks.control.checkpoints import Checkpoints
from compvqa.callbacks.control.journal import Journal, numeric_scores
from compvqa.callbacks.control.run_logger import RunLogger
from compvqa.callbacks.control.stop_signals import StopSignals
from compvqa.callbacks.control.weight_average import WeightAverage
from compvqa.commands.holdouts import audit_holdout
from compvqa.config import Experiment
from compvqa.configuration.keys import shortcuts
from compvqa.datamodules import VqaDataModule
from compvqa.evaluating import backbone_weights, checkpoint_facts, evaluate_initial_weights, restored_backbone
from compvqa.launch.prepare_workers import preparation_helpers
from compvqa.launch.topology import cluster_environment
from compvqa.launch.trainer import accumulation, build_trainer
from compvqa.lightning_modules import Backbone, VqaModule
from compvqa.lightning_modules.checkpoint_format import read_checkpoint
from compvqa.preparation import (
    Prepared,
    checked_corpus,
    initial_backbone,
    look_up_words,
    mine,
    on_local_disk,
    plan_training,
    run_length,
)
from compvqa.run.folder import RunFolder
from compvqa.run.results import EvaluationProgress, mined_concepts, run_model, write_results
from compvqa.sources.atomic import write_json
from compvqa.sources.progress import launcher_rank, notice


def train(experiment: Experiment, callbacks: tuple[Any, ...] = ()) -> RunFolder:
    """Train to the end from wherever the run folder stands. A finished run is left as it is.

    Args:
        callbacks: further Lightning callbacks, for watching a run from Python.
    """
    config = experiment.config
    if not config.trainer.trains:
        return evaluate_initial_weights(experiment)
    cluster_environment(config.trainer)
    accumulation(config)
    run = RunFolder(experiment.run_dir())
    run.check_settings(experiment)
    with preparation_helpers(experiment) if torch.cuda.is_available() else nullcontext():
        corpus = checked_corpus(experiment)
        run.check_inputs(corpus.fingerprints(), run_length(experiment, corpus), partial=True)
        # Before mining, so that missing weights are reported at once.
        backbone = None if run.last.exists() else initial_backbone(experiment, corpus)
        prepared = mine(experiment, corpus)
    with run.owned() if launcher_rank() == 0 else nullcontext():
        run.check_settings(experiment)  # another job may have written here since
        _train(experiment, run, prepared, backbone, callbacks)
    return run


def _train(
    experiment: Experiment, run: RunFolder, prepared: Prepared, backbone: Backbone | None, callbacks: tuple[Any, ...]
) -> None:
    config, first_rank = experiment.config, launcher_rank() == 0
    steps = run_length(experiment, prepared.corpus)
    run.check_inputs(prepared.fingerprints(), steps)
    if run.finished_at(steps):
        notice(f"{run.path} is already finished.")
        return
    corpus = on_local_disk(prepared.corpus)
    last = read_checkpoint(run.last) if run.last.exists() else None
    backbone = restored_backbone(last) if last else backbone
    assert backbone is not None
    backbone.settings = experiment.backbone_settings  # a resumed run may change the operational ones
    look_up_words(backbone, corpus, prepared.mined)
    if backbone.settings.compile:
        notice("backbone.compile is set, so the first steps take minutes.")
        backbone.compile_passes()
    schedule = plan_training(experiment, prepared, backbone)
    audit = audit_holdout(prepared, schedule) if corpus.holdout else None
    position, log_rows = (last["global_step"], last["callbacks"]["Journal"]["log_rows"]) if last else (0, 0)
    del last

    module = VqaModule(backbone, corpus.store.identity, config.optimiser, schedule)
    data = VqaDataModule(corpus, config.data, backbone.tokeniser, schedule)
    logger = RunLogger(run.path, lambda: module.task_steps_done, shortcuts(experiment.flat()))
    journal, signals = (
        Journal(logger, data, config.trainer.log_every_n_steps, config.trainer.enable_progress_bar),
        StopSignals(),
    )
    control = [signals, journal, Checkpoints(run.checkpoints, config.checkpoint, journal, signals)]
    if config.optimiser.average:
        control.insert(0, WeightAverage(config.optimiser.average))
    trainer = build_trainer(
        config,
        unused_parameters=bool(schedule.auxiliary_draws),
        callbacks=[*experiment.regularisers, *callbacks, *control, EvaluationProgress()],
        logger=logger,
        max_epochs=len(schedule.validations),
        accumulate_grad_batches=accumulation(config),
        limit_val_batches=None if "val" in config.data.evaluate else 0,
    )
    sources = {name: each.report["source"] for name, each in prepared.mined.items() if "source" in each.report}
    reports = {name: artefact.report for name, artefact in prepared.mined.items()}
    if first_rank:
        run.begin(experiment, prepared.fingerprints(), steps=steps, mining=reports, sources=sources)
        if audit:
            write_json(run.path / "leak_audit.json", audit)
        logger.start(config.wandb, run.manifest()["id"], experiment.flat(), log_rows)
        notice(
            f"{'Resuming' if position else 'Starting'} {run.path}: {steps} steps of {config.data.batch_size} questions."
        )
    succeeded = False
    try:
        if position < schedule.stretch_ends[-1]:
            trainer.fit(module, datamodule=data, ckpt_path=run.last if position else None, weights_only=True)
        checkpoint = read_checkpoint(run.checkpoints / f"{experiment.reported_checkpoint}.ckpt")
        backbone.load_state_dict(backbone_weights(checkpoint))
        outputs = run_model(trainer, module, data, mined_concepts(reports))
        if first_rank:
            facts = checkpoint_facts(experiment, experiment.reported_checkpoint, checkpoint, sources)
            metrics = write_results(run, experiment, corpus, outputs, facts)
            run.update(finished=True)
            logger.log_results(
                {k: v for split in metrics for k, v in numeric_scores(f"final/{split}", metrics[split]).items()}
            )
            logger.log_examples(list(outputs.examples))
        succeeded = True
    finally:
        logger.close(succeeded)
