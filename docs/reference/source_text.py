"""Reads definitions and comments from the source, and writes them as Markdown."""

import ast
import inspect
import io
import re
import tokenize
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any


class Source:
    """One module's statements, and its comments by line number."""

    def __init__(self, text: str) -> None:
        self.lines, self.tree = text.splitlines(), ast.parse(text)
        tokens = tokenize.generate_tokens(io.StringIO(text).readline)
        self._comments = {
            token.start[0]: token.string.lstrip("# ")
            for token in tokens
            if token.type == tokenize.COMMENT and not token.string.startswith(("# noqa", "# type:"))
        }

    def comment(self, node: ast.stmt) -> str:
        """The comment on the lines just above a statement, and the one at its end."""
        first = node.lineno
        while self.lines[first - 2].lstrip().startswith("#"):
            first -= 1
        numbers = range(first, (node.end_lineno or node.lineno) + 1)
        return " ".join(self._comments[number] for number in numbers if number in self._comments)


@cache
def _source(path: str) -> Source:
    return Source(Path(path).read_text("utf-8"))


def definition(thing: Any) -> tuple[Source, Any]:
    """The source of a top-level class or function, and its node there."""
    source = _source(inspect.getfile(inspect.unwrap(thing)))
    return source, next(node for node in source.tree.body if getattr(node, "name", None) == thing.__name__)


def own_classes(kind: type) -> list[type]:
    """The class and those of its bases that this project defines, nearest first."""
    return [base for base in kind.__mro__ if base.__module__.startswith("compvqa.")]


def field_comment(kind: type, name: str) -> str:
    """From the nearest class that comments on the field, so that a new default needs no new comment."""
    for source, node in map(definition, own_classes(kind)):
        for each in node.body:
            if isinstance(each, ast.AnnAssign) and ast.unparse(each.target) == name and source.comment(each):
                return source.comment(each)
    return ""


def prose(text: str) -> str:
    """One line of Markdown. Outside backticks, what Markdown would take for markup is escaped."""
    parts = re.split(r"(`[^`]*`)", " ".join(text.split()))
    return "".join(part if part.startswith("`") else re.sub(r"[<*$]", r"\\\g<0>", part) for part in parts)


def sentence(text: str) -> str:
    """A comment with a capital and a full stop."""
    text = re.sub(r"^[a-z](?=[a-z]*\b(?![_.]\w))", lambda match: match[0].upper(), prose(text))
    return text + "." * bool(text and not text.endswith((".", "?")))


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (heads, *rows))
    return "\n".join([head, "|" + "---|" * len(heads), *body])


def link(heading: str) -> str:
    """To a heading of the same page, by GitHub's rule for anchors."""
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{heading}](#{anchor})"


def page(blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, (block.strip() for block in blocks))) + "\n"
