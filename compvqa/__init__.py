"""Compositional generalisation in visual question answering."""

from compvqa.released.importing import serve_moved_modules

__version__ = "0.1.0"

serve_moved_modules()
