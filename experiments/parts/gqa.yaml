# GQA's balanced splits: train on train, select on val, report testdev.
data:
  name: gqa
  evaluate: [val, testdev]
