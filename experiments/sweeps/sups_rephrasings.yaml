# Sweep: Table 2 of the SUPS paper: LXMERT with and without SUPS on VQA-Rephrasings.
#   make sweep NAME=sups_rephrasings
experiment: vqa2_lxmert_sups
overrides: [data.rephrasings=true]
variants:
  LXMERT: [regularisers.sups=null]
  LXMERT + SUPS: []
presets:
  toy:
    overrides: [] # the toy world has no rephrasings
