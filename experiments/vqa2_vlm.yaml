# SmolVLM with LoRA on VQA v2.
#   make exp NAME=vqa2_vlm
parts: [vqa2, vlm]
