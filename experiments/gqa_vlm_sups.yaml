# SmolVLM with LoRA and SUPS on GQA.
#   make exp NAME=gqa_vlm_sups
parts: [gqa_vlm, sups]
