# MAC with its GQA recipe. That halves the rate, three times at most, when the training loss stalls; a rate here
# depends on the step alone, so it halves after epochs 10, 15 and 20.
backbone:
  type: mac
data:
  batch_size: 128
optimiser:
  lr: 3e-4
  schedule: staircase
  epoch_factors: [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0.5, 0.5, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.25, 0.25, 0.125]
  average: 0.999
trainer:
  max_epochs: 25
  gradient_clip_val: 8.0

presets:
  tiny:
    backbone: {glove: null, word_width: 64, width: 96, steps: 2}
    data: {batch_size: 32}
    optimiser: {lr: 3e-3, schedule: linear}
    trainer: {max_epochs: 8}
  small:
    backbone: {glove: "spacy:en_core_web_lg", word_width: 300}
  toy:
    backbone:
      extra_words: vocab.txt
      word_width: 32
      width: 64
      word_dropout: 0.0
      sentence_dropout: 0.0
      dropout: 0.0
    data: {batch_size: 64}
    optimiser: {lr: 5e-3}
    trainer: {max_epochs: 6}
