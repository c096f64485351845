# VQA v2: train on train2014, report val2014. The usual answer rule gives 3,129 answers on the full data.
data:
  name: vqa2
  evaluate: [val]
  answers: {splits: [train, val], min_count: 9}

presets:
  tiny:
    data:
      answers: {min_count: 2}
  small:
    data:
      answers: {splits: [train], min_count: 3}
