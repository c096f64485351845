"""Scores as text for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

_COLUMNS = ("accuracy", "binary", "open", "distribution", "acc1", "acc2", "cons", "count")


def cell(value: Any) -> str:
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def text_table(rows: Sequence[Sequence[Any]]) -> str:
    """The first column is aligned left, the others right."""
    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in cells)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def describe_scores(scores: Mapping[str, Any]) -> str:
    """One scorer's whole result."""
    blocks = [text_table([[name, value] for name, value in scores.items() if not isinstance(value, dict)])]
    for name, groups in scores.items():
        if isinstance(groups, dict):
            rows = [[key, group["accuracy"], group["count"]] for key, group in groups.items()]
            blocks.append(text_table([[name.replace("_", " "), "accuracy", "count"], *rows]))
    return "\n\n".join(blocks)


def describe_metrics(metrics: Mapping[str, Mapping[str, Any]]) -> str:
    """A run's headline figures, one row per split, and the notes that must go with them."""
    columns = [name for name in _COLUMNS if any(name in scores for scores in metrics.values())]
    rows = [[split, *(scores.get(name, "") for name in columns)] for split, scores in metrics.items()]
    recalls = [
        f"Grounding on {split}, {recall['count']} mentions: "
        + ", ".join(
            f"recall@{k[3:]} {v:.2f} (chance {recall[f'chance_{k}']:.2f})" for k, v in recall.items() if k[:3] == "at_"
        )
        for split, scores in metrics.items()
        if (recall := scores.get("grounding_recall"))
    ]
    notes = dict.fromkeys(note for scores in metrics.values() for note in scores.get("notes", []))
    return "\n".join([text_table([["split", *columns], *rows]), *recalls, *(f"Note: {note}" for note in notes)])
