# Pre-trained VL-T5 with its published recipe. Epoch30.pth is a browser download, and goes in data.root.
backbone:
  type: vlt5
  pretrained:
    weights: Epoch30.pth
    extractor: bottom-up-36
    colour_order: BGR
    seen: [gqa/train, gqa/val, vqa2/train, vqa2/val, vqacp2/train, vqacp2/test]
data:
  batch_size: 320  # the published 80 on each of 4 GPUs
  micro_batch_size: 80
  eval_batch_size: 256
optimiser:
  lr: 5e-5
  eps: 1e-6
  weight_decay: 0.01
  schedule: linear
  warmup: 0.1
trainer:
  max_epochs: 20
  gradient_clip_val: 5.0

presets:
  tiny:
    backbone:
      pretrained: null
      tokeniser: null
      beams: 1
      max_tokens: 32
      size: {d_model: 96, d_kv: 24, d_ff: 192, num_heads: 4, num_layers: 2, num_decoder_layers: 1}
    data: {batch_size: 32, micro_batch_size: null}
    optimiser: {lr: 3e-3, betas: [0.9, 0.98]}
    trainer: {max_epochs: 6}
  toy:
    backbone:
      tokeniser: vocab.txt
      dropout: 0.0
      max_answer_tokens: 4
      size: {d_model: 64, d_kv: 16, d_ff: 64}
    data: {batch_size: 64}
    trainer: {max_epochs: 5}
