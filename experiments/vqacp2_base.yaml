# The skills paper's Base on VQA-CP v2.
#   make data NAME=vqacp2 && make exp NAME=vqacp2_base
parts: [vqacp2, base]
