"""Scores as text for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

_COLUMNS = (
    "accuracy",
    "binary",
    "open",
    "distribution",
    "head",
    "tail",
    "gap",
    "ori",
    "rep",
    "cs1",
    "cs2",
    "cs3",
    "cs4",
    "count",
)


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
        if isinstance(groups, dict) and "cons" in groups:
            blocks.append(f"{name}\n{describe_scores(groups)}")
        elif isinstance(groups, dict):
            rows = [[key, group["accuracy"], group["count"]] for key, group in groups.items()]
            blocks.append(text_table([[name.replace("_", " "), "accuracy", "count"], *rows]))
    return "\n\n".join(blocks)


def _substitution_row(metrics: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """A row of the SUPS paper's Table 1."""
    pairs = {name.removeprefix("sps_"): scores for name, scores in metrics.items() if name.startswith("sps_")}
    cells = {
        f"{kind} acc1 / acc2 / cons": " / ".join(f"{p[key]:.1f}" for key in ("acc1", "acc2", "cons"))
        for kind, p in pairs.items()
    }
    if "sps" not in metrics:
        return []
    methods = dict.fromkeys(f"paired by {pair['paired_by']}, correct = {pair['correct']}" for pair in pairs.values())
    return [
        "",
        text_table([[*cells, "HM"], [*cells.values(), metrics["sps"]["hm"]]]),
        *(f"({each})" for each in methods),
    ]


def describe_metrics(metrics: Mapping[str, Mapping[str, Any]]) -> str:
    """A run's headline figures, and the notes that must go with them."""
    plain = {split: scores for split, scores in metrics.items() if split.partition("_")[0] != "sps"}
    columns = [name for name in _COLUMNS if any(name in scores for scores in plain.values())]
    rows = [[split, *(scores.get(name, "") for name in columns)] for split, scores in plain.items()]
    recalls = [
        f"Grounding on {split}, {recall['count']} mentions: "
        + ", ".join(
            f"recall@{k[3:]} {v:.2f} (chance {recall[f'chance_{k}']:.2f})" for k, v in recall.items() if k[:3] == "at_"
        )
        for split, scores in metrics.items()
        if (recall := scores.get("grounding_recall"))
    ]
    notes = dict.fromkeys(note for scores in metrics.values() for note in scores.get("notes", []))
    return "\n".join(
        [
            text_table([["split", *columns], *rows]),
            *_substitution_row(metrics),
            *recalls,
            *(f"Note: {note}" for note in notes),
        ]
    )
