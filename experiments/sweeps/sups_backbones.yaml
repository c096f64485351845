# Sweep: Tables 1 and 3 of the SUPS paper, which share their runs: each backbone with and without SUPS.
#   make sweep NAME=sups_backbones ARGS="data.sps_root=/data/gqa-sps"
experiment: gqa_lxmert
variants:
  LXMERT: []
  LXMERT + SUPS: {experiment: gqa_lxmert_sups}
  MAC: {experiment: gqa_mac, against: MAC}
  MAC + SUPS: {experiment: gqa_mac_sups, against: MAC}
  ViLT: {experiment: gqa_vilt, against: ViLT}
  ViLT + SUPS: {experiment: gqa_vilt_sups, against: ViLT}
  mPLUG: {experiment: gqa_mplug, against: mPLUG}
  mPLUG + SUPS: {experiment: gqa_mplug_sups, against: mPLUG}
  BEiT-3: {experiment: gqa_beit3, against: BEiT-3}
  BEiT-3 + SUPS: {experiment: gqa_beit3_sups, against: BEiT-3}
  VL-T5: {experiment: gqa_vlt5, against: VL-T5}
