# Base with SUPS, on all of VQA v2's training labels.
#   make data NAME=vqa2 && make exp NAME=vqa2_base_sups
parts: [vqa2_base, sups]
