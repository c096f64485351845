# BLIP-VQA with LoRA on GQA. `compvqa eval gqa_blip` gives its zero-shot score.
#   make exp NAME=gqa_blip
parts: [gqa, blip]
