# Base with both papers' methods, with counting x {animals} held out.
#   make data NAME=vqa2 && make exp NAME=vqa2_base_sups_skills_concepts
parts: [vqa2_base_skills_concepts, sups]
