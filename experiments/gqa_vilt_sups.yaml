# ViLT with SUPS on GQA.
#   make data NAME=gqa && make exp NAME=gqa_vilt_sups
parts: [gqa_vilt, sups]
