# LXMERT fine-tuned on VQA v2's train split. Its pre-training saw most of val, and the results say so.
#   make data NAME=vqa2 && make exp NAME=vqa2_lxmert
parts: [vqa2, lxmert]
optimiser:
  lr: 5e-5 # LXMERT's published rate for VQA
