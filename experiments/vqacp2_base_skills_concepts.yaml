# Base with concept grounding and skill matching on VQA-CP v2.
#   make data NAME=vqacp2 && make exp NAME=vqacp2_base_skills_concepts
parts: [vqacp2_base, skills_concepts]
