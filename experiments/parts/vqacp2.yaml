# VQA-CP v2. It has no val split and its test split never selects, so the last checkpoint is reported.
data:
  name: vqacp2
  evaluate: [test]
  answers: {splits: [train, test], min_count: 9}

presets:
  tiny:
    data:
      answers: {min_count: 2}
