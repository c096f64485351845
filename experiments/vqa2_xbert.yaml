# X-BERT, a single-stream transformer from scratch, on all of VQA v2's training labels.
#   make data NAME=vqa2 && make exp NAME=vqa2_xbert
parts: [vqa2, xbert]
