"""An experiment's prepared data: its settings, its input files, and what is opened from them."""

from typing import TYPE_CHECKING

from compvqa.sources.lazy import lazy_names

if TYPE_CHECKING:
    from compvqa.sources.corpus.prepared import Corpus, held_out_rows, open_corpus
else:  # so that the settings load without the table and image libraries
    __getattr__ = lazy_names(__name__, __name__, {"prepared": "Corpus held_out_rows open_corpus"})

__all__ = ["Corpus", "held_out_rows", "open_corpus"]
