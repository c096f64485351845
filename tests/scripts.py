"""What a user's own script builds, on the small toy world."""

import torch
from lightning import Callback, Trainer

from compvqa.datamodules import GqaDataModule
from compvqa.lightning_modules import VqaModule

TOY = {"preset": "toy", "toy": {"train_images": 20, "evaluation_images": 5}, "batch_size": 16, "sps": []}


def parts(backbone="lxmert", kind=GqaDataModule, optimiser=None, seed=None, **settings):
    data = kind(**TOY | settings)
    return VqaModule.from_data(data, backbone, optimiser, seed=seed), data


def stock(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    quiet["enable_checkpointing"] = any("Checkpoint" in type(each).__name__ for each in callbacks)
    return Trainer(callbacks=list(callbacks), **quiet | {"max_epochs": 2} | options)


def assert_same_weights(module, weights, tolerance=0.0):
    torch.testing.assert_close(dict(module.state_dict()), dict(weights), rtol=0, atol=tolerance)


class Rows(Callback):
    """The rows of each micro-batch that has any."""

    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seen += [batch.samples.rows.tolist()] if batch.samples else []


if __name__ == "__main__":
    import sys

    from compvqa.callbacks import ConceptGrounding, Sups

    devices, out = int(sys.argv[1]), sys.argv[2]
    model, data = parts(optimiser={"eps": 1e-3}, eval_batch_size=7, auxiliary={"p_sep": 0.5})
    trainer = stock(Sups(k_q=3, k_v=3), ConceptGrounding(), devices=devices, gradient_clip_val=1.0)
    trainer.fit(model, data)
    scores = trainer.test(model, data, verbose=False)
    answers = [answer for batch in trainer.predict(model, data) for answer in batch]
    torch.save([model.state_dict(), scores, answers], f"{out}{trainer.global_rank}")
