"""A comparison as one HTML page, with no script and nothing to fetch."""

from html import escape

from compvqa.evaluation.reports.comparison import Comparison
from compvqa.evaluation.reports.formats import LEGEND, Row, tables
from compvqa.evaluation.reports.page.charts import k_sweep, loss_curves
from compvqa.evaluation.reports.page.examples import fixed_and_broken
from compvqa.evaluation.reports.page.heat_maps import heat_maps as skill_maps  # a submodule has that name

_STYLE = """
body{font:15px/1.4 system-ui,sans-serif;margin:2em;color:#212529;background:#fff}
h2{margin:1.6em 0 .3em}p,ul{max-width:70em}.quiet,.gain,.published{color:#5c636a;font-size:13px}
.wide{overflow-x:auto}table{border-collapse:collapse;margin:0 0 1.2em;font-variant-numeric:tabular-nums}
td,th{padding:.2em .8em;text-align:right;white-space:pre}td:first-child,th:first-child{text-align:left}
.header th{border-bottom:2px solid #495057}.mean td{border-top:1px solid #dee2e6}.published{font-style:italic}
.up{color:#1b6e2f;font-weight:600}.down{color:#c92a2a;font-weight:600}
figure{display:inline-block;vertical-align:top;margin:0 1.5em 1em 0}figcaption{font-weight:600}
svg text{font-size:11px}.key{margin-right:1.2em;white-space:nowrap}summary{cursor:pointer;font-weight:600}
.heat{font-size:12px}.heat td,.heat th{padding:.3em .45em;text-align:center}
.held{outline:2px solid #212529;outline-offset:-2px;font-weight:700}
.example{width:372px;font-size:13px;overflow-wrap:anywhere}.side{display:inline-block;vertical-align:top;width:180px}
.side+.side{margin-left:8px}.photo{position:relative;overflow:hidden}.photo img{display:block;width:100%}
.photo.none{height:135px;background:#e9ecef}.box{position:absolute;box-sizing:border-box;border:2px solid}
.box b{position:absolute;left:0;color:#fff;font-size:11px;line-height:13px;white-space:nowrap}
"""


def _row(row: Row) -> str:
    def cell(text: str) -> str:
        if row.kind == "header":
            return f"<th>{escape(text)}</th>"
        clear = row.kind == "gain" and text.endswith("]*")
        return f'<td class="{("up" if text[0] == "+" else "down") if clear else ""}">{escape(text)}</td>'

    return f'<tr class="{row.kind}">{"".join(map(cell, row.cells))}</tr>'


def as_page(comparison: Comparison) -> str:
    results = "".join(
        f'<div class="wide"><table>{"".join(map(_row, rows))}</table></div>' for rows in tables(comparison)
    )
    notes = "".join(f"<li>{escape(note)}</li>" for note in comparison.notes)
    sections = {
        "Loss terms": loss_curves(comparison),
        "Number of supports": k_sweep(comparison),
        "Accuracy by skill and concept": skill_maps(comparison),
        "Fixed and broken": fixed_and_broken(comparison),
    }
    body = "".join(f"<section><h2>{title}</h2>{content}</section>" for title, content in sections.items() if content)
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<title>Comparison</title><link rel="icon" href="data:,"><style>{_STYLE}</style><h1>Comparison</h1>'
        f'<ul>{notes}</ul>{results}<p class="quiet">{LEGEND}</p>{body}</html>\n'
    )
