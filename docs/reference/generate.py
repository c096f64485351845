"""Writes the reference pages from the code. Run it with `make docs`."""

from pathlib import Path

from python_page import python_page
from settings_page import settings_page

PAGES = {"settings.md": settings_page, "python.md": python_page}

if __name__ == "__main__":
    for name, write in PAGES.items():
        Path(__file__).with_name(name).write_text(write(), "utf-8", newline="\n")
