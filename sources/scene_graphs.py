"""Reads object boxes from GQA's scene graphs."""

from pathlib import Path

from compvqa.sources.errors import UserError
from compvqa.sources.json_records import json_objects

Box = tuple[float, float, float, float]  # x1, y1, x2, y2, as shares of the image's sides


def scaled_box(x: float, y: float, w: float, h: float, width: float, height: float) -> Box:
    return x / width, y / height, (x + w) / width, (y + h) / height


def read_object_boxes(path: Path) -> dict[str, dict[str, Box]]:
    """Image id to object id to box. A few real boxes leave the frame; they are kept as they are."""
    boxes = {}
    for place, image_id, graph in json_objects(path):
        try:
            boxes[str(image_id)] = {
                key: scaled_box(thing["x"], thing["y"], thing["w"], thing["h"], graph["width"], graph["height"])
                for key, thing in graph["objects"].items()
            }
        except (AttributeError, KeyError, TypeError, ZeroDivisionError) as error:
            raise UserError(f"{place} is not a GQA scene graph ({error!r}).") from error
    return boxes
