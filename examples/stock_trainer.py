"""Trains Base with SUPS under Lightning's own Trainer. Run it in a folder with train.csv, val.csv and their photos."""

from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from compvqa.callbacks import Sups
from compvqa.datamodules import TableDataModule
from compvqa.lightning_modules import VqaModule

data = TableDataModule(files={"train": "train.csv", "val": "val.csv"}, batch_size=32, preset="tiny")
model = VqaModule.from_data(data, backbone="base", optimiser={"lr": 2e-3})
best = ModelCheckpoint("checkpoints", "best", monitor="val/accuracy", mode="max")
trainer = Trainer(
    max_epochs=4,
    gradient_clip_val=5.0,
    logger=CSVLogger("logs"),
    log_every_n_steps=5,
    callbacks=[Sups(modality="image", k_v=3), EarlyStopping("val/accuracy", mode="max"), best],
)
trainer.fit(model, data)
trainer.validate(model, data, ckpt_path="best")
