# The recipe of the skills paper's Base, which X-BERT shares:
# three epochs of warm-up, then x 0.2 from the 11th and the 13th.
data:
  batch_size: 64
optimiser:
  lr: 1e-4
  betas: [0.9, 0.98]
  eps: 1e-9
  schedule: staircase
  epoch_factors: [0.25, 0.5, 0.75, 1, 1, 1, 1, 1, 1, 1, 0.2, 0.2, 0.04]
trainer:
  max_epochs: 13

presets:
  tiny:
    backbone: {glove: null, word_width: 64, width: 96, heads: 4, feed_forward: 192, layers: 2}
    data: {batch_size: 32}
    optimiser: {lr: 1e-3, schedule: linear}
    trainer: {max_epochs: 8}
  small:
    backbone:
      glove: "spacy:en_core_web_lg"
      word_width: 300
      width: 192
      feed_forward: 256
      dropout: 0.0
    optimiser: {lr: 5e-4, betas: [0.9, 0.999], warmup: 0.05}
    trainer: {max_epochs: 6}
  smaller:
    backbone: {width: 128, feed_forward: 128}
    data: {batch_size: 64}
    optimiser: {lr: 1.2e-3}
    trainer: {max_epochs: 4}
  toy:
    data: {batch_size: 64}
    backbone: {extra_words: vocab.txt, width: 64, feed_forward: 64, dropout: 0.0}
    optimiser: {lr: 2e-3}
