# LXMERT with SUPS on VQA-CP v2. Its pre-training saw most of this test split, and the results say so.
#   make data NAME=vqacp2 && make exp NAME=vqacp2_lxmert_sups
parts: [vqacp2, lxmert, sups]

optimiser:
  lr: 5e-5 # LXMERT's published rate for VQA
