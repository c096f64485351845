# The skills paper's Base on all of VQA v2's training labels.
#   make data NAME=vqa2 && make exp NAME=vqa2_base
parts: [vqa2, base]
