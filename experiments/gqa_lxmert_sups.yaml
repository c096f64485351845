# LXMERT with SUPS on GQA.
#   make data NAME=gqa && make exp NAME=gqa_lxmert_sups
parts: [gqa_lxmert, sups]
