"""Which files in a data root make up each split."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from compvqa.sources.datasets.gqa import read_gqa
from compvqa.sources.datasets.vqa import read_vqa
from compvqa.sources.errors import UserError, some_of, suggestion
from compvqa.sources.io.files import find_file
from compvqa.sources.io.predictions import write_gqa_predictions, write_vqa_predictions
from compvqa.sources.questions.table import Reader

REDRAWN_PHOTOS = "images_for_visual_enity_sps"  # spelt as released
REDRAWN_FEATURES = "features_for_visual_entity_sps.tsv"
# Ways to supply one split, best first; each way is a list of files that must all be there.
Alternatives = list[list[str]]


@dataclass(frozen=True)
class Layout:
    splits: dict[str, Alternatives]
    sps_files: Alternatives  # with {kind} and {side}
    read: Reader
    write_predictions: Callable[[Path, Mapping[str, str]], None]

    def alternatives(self, split: str) -> Alternatives:
        if split.startswith("sps_") and split.endswith(("_a", "_b")):
            kind, side = split[4:-2].replace("_", "-"), split[-1].upper()
            return [[name.format(kind=kind, side=side) for name in names] for names in self.sps_files]
        if split not in self.splits:
            raise UserError(
                f"Unknown split '{split}'. {suggestion(split, self.splits)} "
                f"A split of your own is named with data.files.{split}=[FILE]."
            )
        return self.splits[split]

    def find(self, split: str, root: Path) -> tuple[list[Path], str | None]:
        """The split's files, or else a description of what is missing."""
        lacking = []
        for names in self.alternatives(split):
            found = {name: find_file(root, name) for name in names}
            lacking.append([name for name, path in found.items() if path is None])
            if not lacking[-1]:
                return [path for path in found.values() if path], None
        return [], f"{split} questions: {some_of(lacking[0], 3)}"


def _gqa_splits() -> dict[str, Alternatives]:
    splits: dict[str, Alternatives] = {}
    for split in ("train", "val", "testdev", "test", "challenge"):
        splits[split] = [[f"{split}_balanced_questions.json"]]
        splits[f"{split}_all"] = [[f"{split}_all_questions.json"]]
    splits["train_all"].insert(0, [f"train_all_questions_{chunk}.json" for chunk in range(10)])
    splits |= {f"ood_{part}": [[f"ood_testdev_{part}.json"]] for part in ("head", "tail")}
    splits["submission"] = [["submission_all_questions.json"], ["submit.json"]]
    for split, lxmert_name in (("train", "train"), ("val", "valid"), ("testdev", "testdev")):
        splits[split].append([f"{lxmert_name}.json"])
    return splits


def _vqa_files(subtype: str) -> list[str]:
    return [f"v2_OpenEnded_mscoco_{subtype}_questions.json", f"v2_mscoco_{subtype}_annotations.json"]


_VQA_SPS = [
    [f"vqav2-sps-{infix}{part}-{{kind}}-val-{{side}}.json" for part in ("questions", "annotations")]
    for infix in ("", "v2-")
]
_VQA_SPLITS = {
    "train": [_vqa_files("train2014"), ["train.json"]],
    "val": [_vqa_files("val2014"), ["nominival.json", "minival.json"]],
    "trainval": [_vqa_files("train2014") + _vqa_files("val2014")],
    "testdev": [_vqa_files("test-dev2015")[:1]],
    "test": [_vqa_files("test2015")[:1], ["test.json"]],
    "rephrasings": [_vqa_files("valrep2014_humans_og")],
}
_CP_SPLITS = {
    split: [[f"vqacp_v2_{split}_{part}.json" for part in ("questions", "annotations")]] for split in ("train", "test")
}
LAYOUTS = {
    "gqa": Layout(_gqa_splits(), [["gqa-sps-balanced-{kind}-val-{side}.json"]], read_gqa, write_gqa_predictions),
    "vqa2": Layout(_VQA_SPLITS, _VQA_SPS, read_vqa, write_vqa_predictions),
    "vqacp2": Layout(_CP_SPLITS, _VQA_SPS, read_vqa, write_vqa_predictions),
    "table": Layout({}, _VQA_SPS, read_vqa, write_vqa_predictions),  # its own splits are under data.files
}
