# LXMERT with SUPS on GQA, with synonym swaps in place of back-translation. That is our extension, and translates nothing.
#   make exp NAME=gqa_lxmert_sups_lexicon
parts: [gqa_lxmert_sups]
mining: &lexicon
  question_supports: {source: lexicon}

presets: # these name a source of their own
  tiny: {mining: *lexicon}
  small: {mining: *lexicon}
