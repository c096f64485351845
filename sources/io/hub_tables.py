"""Hugging Face data sets as Parquet files, and the pictures that are embedded in them."""

from collections.abc import Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any

from compvqa.sources.cache import build_once
from compvqa.sources.errors import UserError, first_line
from compvqa.sources.fingerprints import model_fingerprint, verified_sha256
from compvqa.sources.io.files import locate
from compvqa.sources.io.rows import file_kind, table_rows
from compvqa.sources.progress import progress
from compvqa.sources.questions.question import text_field


def picture_id(cell: dict[str, Any], place: str) -> str:
    if not cell.get("bytes"):
        return text_field(cell, place, "path")
    return blake2b(cell["bytes"], digest_size=10).hexdigest()


def table_files(name: str, root: Path, key: str) -> list[Path]:
    """A file, a folder of Parquet files or from `save_to_disk`, or `hf:OWNER/NAME[:CONFIG]:SPLIT` from the hub."""
    path = None if name.startswith("hf:") else locate(name, root, key)
    if path and path.is_file():
        return [path]
    if path and (shards := sorted(path.glob("*.parquet"))):
        return shards

    def export(folder: Path) -> dict[str, Any]:
        import datasets

        try:
            if path:
                dataset = datasets.Dataset.load_from_disk(str(path))
            else:
                _, repository, *config, split = name.split(":")
                dataset = datasets.load_dataset(repository, *config, split=split)
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(
                f"{key}: cannot load '{name}' ({first_line(error)}). Name one split, as in hf:OWNER/NAME:CONFIG:SPLIT."
            ) from error
        dataset.to_parquet(folder / "table.parquet")
        return {"rows": len(dataset)}

    source = {"source": model_fingerprint(str(path)) if path else name}
    return [build_once("hub_tables", source, export).folder / "table.parquet"]


def embedded_photos(path: Path, image_columns: Sequence[str], keyed_by_id: bool) -> Path | None:
    """A folder with a Parquet table's embedded pictures, named as the questions refer to them."""
    if file_kind(path) != "parquet":
        return None
    columns = {"image": image_columns, "id": ("id", "image_id")}

    def unpack(folder: Path) -> dict[str, Any]:
        rows = table_rows(path, columns, ["image", "id"] if keyed_by_id else ["image"])
        for place, row in progress(rows, f"unpacking {path.name}", unit=" rows"):
            if not isinstance(row["image"], dict):
                break
            name = text_field(row, place, "id") if keyed_by_id else picture_id(row["image"], place)
            if row["image"].get("bytes"):
                if Path(name).name != name:
                    raise UserError(f"{place}: the id '{name}' is not a plain name.")
                (folder / f"{name}.jpg").write_bytes(row["image"]["bytes"])  # decoding goes by content
        return {}

    key = {"file": verified_sha256(path), "columns": list(image_columns), "keyed_by_id": keyed_by_id}
    return build_once("embedded_photos", key, unpack).folder
