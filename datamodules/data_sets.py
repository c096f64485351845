"""One DataModule for each built-in data set."""

from pathlib import Path
from typing import Any

from compvqa.configuration.compose import shipped
from compvqa.datamodules.from_files import FilesDataModule


class GqaDataModule(FilesDataModule):
    """GQA's balanced splits: it trains on train, validates on val and tests on testdev."""

    parts = ("gqa",)


class Vqa2DataModule(FilesDataModule):
    """VQA v2: it trains on train2014, and validates and tests on val2014."""

    parts = ("vqa2",)


class NovelCompositionDataModule(FilesDataModule):
    """A data set whose training questions of one kind lose their answers. Those of val are also scored as `novel`."""

    def __init__(self, root: str | Path | None = None, *, holdout: str, name: str = "vqa2", **settings: Any) -> None:
        """`holdout` is `SKILL:CONCEPT+CONCEPT`, or concepts alone, and `name` the data set's."""
        vars(self)["parts"] = (name,) * (name in shipped("parts"))
        super().__init__(root, name=name, holdout=holdout, **settings)
        if self.test_split != "test":
            self.test_split = "val"


class TableDataModule(FilesDataModule):
    """Your own tables of image, question and answer."""

    def __init__(self, root: str | Path | None = None, *, files: dict[str, Any], **settings: Any) -> None:
        """`files` names each split's table. By default, all but the training split are evaluated."""
        others = sorted(
            (split for split in files if split != settings.get("train", "train")), key=lambda split: split != "val"
        )
        super().__init__(root, files=files, **{"name": "table", "evaluate": others, **settings})
