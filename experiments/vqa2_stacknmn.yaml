# StackNMN on all of VQA v2's training labels.
#   make data NAME=vqa2 && make exp NAME=vqa2_stacknmn
parts: [vqa2, stacknmn]
