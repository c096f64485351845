# A vision-language model on GQA without training, as in Table 1 of the SUPS paper.
#   compvqa eval gqa_zero_shot backbone.model=llava-hf/llava-1.5-7b-hf backbone.dtype=bfloat16
parts: [gqa, zero_shot]
data:
  evaluate: [testdev]
