# BEiT-3 with SUPS on GQA.
#   make data NAME=gqa && make exp NAME=gqa_beit3_sups
parts: [gqa_beit3, sups]
