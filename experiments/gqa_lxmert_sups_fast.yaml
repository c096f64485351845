# A cheaper method than SUPS: no gradient flows through the supports. Not the paper's.
#   make exp NAME=gqa_lxmert_sups_fast ARGS="regularisers.sups.shortcut=bank"   (cheaper still)
parts: [gqa_lxmert_sups]
regularisers:
  sups: {shortcut: frozen}
