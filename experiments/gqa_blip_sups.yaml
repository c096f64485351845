# BLIP-VQA with LoRA and SUPS on GQA.
#   make exp NAME=gqa_blip_sups
parts: [gqa_blip, sups]
