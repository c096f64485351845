# Pre-trained BEiT3-base with its published VQA v2 recipe, less augmentation. None is published for GQA.
# To start from the VQA v2 model, set
#   weights: https://github.com/addf400/files/releases/download/beit3/beit3_base_patch16_480_vqa.pth
#   answers: the answer2label.txt that the authors' code writes
#   seen: [vqa2/train, vqa2/val, vqacp2/train, vqacp2/test]
backbone:
  type: beit3
  pretrained:
    weights: https://github.com/addf400/files/releases/download/beit3/beit3_base_patch16_224.pth
    seen: []  # photos, text and web captions; no questions
  pixels: {height: 480, width: 480, patch: 16}
  drop_path: 0.1
  head_lr_scale: 20
data:
  batch_size: 128
  micro_batch_size: 16
optimiser:
  lr: 3e-5
  betas: [0.9, 0.98]
  eps: 1e-8
  weight_decay: 0.01
  schedule: cosine
  warmup: 0.1
  final_lr: 1e-6
trainer:
  max_epochs: 10

presets:
  tiny:
    backbone:
      pretrained: null
      tokeniser: google-bert/bert-base-uncased
      pixels: {height: 48, width: 64, patch: 16}
      size: {width: 64, heads: 4, ffn_width: 128, layers: 2, init_std: 0.18}
      head_lr_scale: 1
    data: {batch_size: 32, micro_batch_size: null}
    optimiser: {lr: 3e-3, schedule: linear}
    trainer: {max_epochs: 6, gradient_clip_val: 5.0}
  toy:
    backbone:
      tokeniser: vocab.txt
      drop_path: 0.0
      pixels: {height: 24, width: 32, patch: 8}  # one patch for each cell of a scene
      mean: [0.933, 0.925, 0.894]  # the background, so that an empty cell is zero
      std: [0.25, 0.25, 0.25]
      size: {width: 48, ffn_width: 96}
    data:
      batch_size: 64
      toy: {train_images: 15000}  # shapes are learnt late, and from many examples
    optimiser: {lr: 2e-3}
    trainer: {max_epochs: 4}
