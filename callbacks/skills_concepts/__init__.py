"""The skills paper's regularisers: concept grounding, skill matching and the masked-word control."""
