# What the cheaper forms of SUPS cost in consistency.
experiment: gqa_lxmert_sups
overrides: [preset=toy]
variants:
  SUPS: []
  frozen: [regularisers.sups.shortcut=frozen]
  bank: [regularisers.sups.shortcut=bank]
  no SUPS: [regularisers.sups=null]
