# BEiT-3 fine-tuned on GQA's balanced train split. It reads the photos, and needs no region features.
#   make data NAME=gqa && make exp NAME=gqa_beit3
parts: [gqa, beit3]
