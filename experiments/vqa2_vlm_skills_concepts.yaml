# SmolVLM with LoRA, concept grounding and skill matching on VQA v2. Add data.holdout for a novel split.
#   make exp NAME=vqa2_vlm_skills_concepts
parts: [vqa2_vlm, skills_concepts]
