# X-Att. The paper gives 12 layers and no schedule: their split and the warm-up are ours.
backbone:
  type: xatt
  size: {l_layers: 4, r_layers: 4, x_layers: 4}
data:
  batch_size: 64
optimiser:
  lr: 1e-4
  schedule: linear
  warmup: 0.1
trainer:
  max_epochs: 20
  gradient_clip_val: 5.0
presets:
  tiny:
    backbone:
      glove: null
      word_width: 64
      size:
        hidden_size: 96
        num_attention_heads: 4
        intermediate_size: 192
        l_layers: 1
        r_layers: 1
        x_layers: 2
        initializer_range: 0.05
    data: {batch_size: 32}
    optimiser: {lr: 1e-3, betas: [0.9, 0.98]}
    trainer: {max_epochs: 6}
  small:
    backbone: {glove: "spacy:en_core_web_lg", word_width: 300}
  toy:
    data: {batch_size: 64}
    backbone:
      extra_words: vocab.txt
      dropout: 0.0
      size: {hidden_size: 64, intermediate_size: 64, l_layers: 0, r_layers: 0, initializer_range: 0.1}
    optimiser: {lr: 3e-3}
    trainer: {max_epochs: 4}
