# StackNMN as the skills paper trains it: three steps, and XNM's rate and batch size. The paper ran it in XNM's code
# and gives no schedule, clipping or length, so those are XNM's too.
backbone:
  type: stacknmn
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
    backbone: {glove: null, train_words: true, word_width: 64, width: 96, answer_bias: -4.0}
    data: {batch_size: 32}
    optimiser: {lr: 3e-3, schedule: linear}
    trainer: {max_epochs: 8}
  small:
    backbone: {glove: "spacy:en_core_web_lg", word_width: 300}
  toy:
    backbone: {extra_words: vocab.txt, word_width: 32, width: 64, dropout: 0.0}
    data: {batch_size: 64}
    optimiser: {lr: 5e-3}
    trainer: {max_epochs: 6}
