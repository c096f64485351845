# BLIP-VQA with LoRA on VQA v2. It was trained on val, so its score there is no test.
#   make exp NAME=vqa2_blip
parts: [vqa2, blip]
