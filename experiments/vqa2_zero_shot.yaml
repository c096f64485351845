# A vision-language model on VQA v2 without training.
#   compvqa eval vqa2_zero_shot data.rephrasings=true
parts: [vqa2, zero_shot]
