# VL-T5 fine-tuned on GQA's balanced train split. Put the published Epoch30.pth in data.root first.
#   make data NAME=gqa && make exp NAME=gqa_vlt5
parts: [gqa, vlt5]
