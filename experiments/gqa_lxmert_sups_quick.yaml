# LXMERT with SUPS on GQA, with cheaper question supports than the paper's.
#   pip install '.[translate]' && make exp NAME=gqa_lxmert_sups_quick
parts: [gqa_lxmert_sups, quick_supports]
