# XNM with its released VQA recipe, which the skills paper follows.
backbone:
  type: xnm
data:
  batch_size: 256
optimiser:
  lr: 8e-4
  schedule: halving
  half_life: 50000
trainer:
  max_epochs: 100
  gradient_clip_val: 0.5
  gradient_clip_algorithm: value

presets:
  tiny:
    backbone: {glove: null, word_width: 64, width: 96, node_width: 64, edge_width: 32, dropout: 0.1}
    data: {batch_size: 32}
    optimiser: {lr: 3e-3, schedule: linear}
    trainer: {max_epochs: 8}
  small:
    backbone: {glove: "spacy:en_core_web_lg", word_width: 300}
  toy:
    backbone: {extra_words: vocab.txt, word_width: 32, width: 64, dropout: 0.0, gumbel_noise: false, head_norm: layer}
    data: {batch_size: 64}
    optimiser: {lr: 5e-3}
    trainer: {max_epochs: 6}
