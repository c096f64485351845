# mPLUG-base with SUPS on GQA.
#   make data NAME=gqa && make exp NAME=gqa_mplug_sups
parts: [gqa_mplug, sups]
data:
  micro_batch_size: 8  # each row takes up to 12 photos through the ViT: its own, 10 supports and a negative
