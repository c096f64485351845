"""What is wrong with a YAML file, worded for the person who typed it."""

from pathlib import Path

import yaml

from compvqa.sources.errors import UserError


def invalid_yaml(path: Path, text: bytes, error: yaml.MarkedYAMLError) -> UserError:
    """The line is quoted so that a tab or a no-break space shows."""
    problem = " ".join(filter(None, [error.context, str(error.problem).partition(". See ")[0]]))
    message = f"{path} is not valid YAML: {problem}."
    mark = error.problem_mark
    if isinstance(error, yaml.scanner.ScannerError) and error.context_mark is not None:
        mark = error.context_mark  # where the token began
    lines = text.decode(errors="replace").splitlines()
    if mark is None or mark.line >= len(lines):
        return UserError(message)
    return UserError(f"{message} Line {mark.line + 1} is {lines[mark.line]!r:.200}.")
