# Sweep: Tables 1 and 3 of the SUPS paper, which share their runs: each backbone with and without SUPS.
#   make sweep NAME=sups_backbones ARGS="data.sps_root=/data/gqa-sps"
experiment: gqa_lxmert
variants:
  LXMERT: []
  LXMERT + SUPS: {experiment: gqa_lxmert_sups}
