# LXMERT with SUPS on VQA v2.
#   make data NAME=vqa2 && make exp NAME=vqa2_lxmert_sups
parts: [vqa2_lxmert, sups]
