# LXMERT fine-tuned on GQA's balanced train split: the baseline of the SUPS paper.
#   make data NAME=gqa && make exp NAME=gqa_lxmert
parts: [gqa, lxmert]
