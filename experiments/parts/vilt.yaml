# Pre-trained ViLT-B/32 with its published VQA v2 recipe, less RandAugment. None is published for GQA.
# To start from the VQA v2 model, set
#   weights: dandelin/vilt-b32-finetuned-vqa
#   seen: [vqa2/train, vqa2/val, vqacp2/train, vqacp2/test]
backbone:
  type: vilt
  pretrained:
    weights: dandelin/vilt-b32-mlm
    seen: []  # captions only, although those of COCO and Visual Genome describe the photos of VQA v2 and GQA
  pixels: {height: 384, width: 512, patch: 32}
  head_lr_scale: 10
data:
  batch_size: 256
  micro_batch_size: 64
optimiser:
  lr: 1e-4
  betas: [0.9, 0.98]
  eps: 1e-8
  weight_decay: 0.01
  schedule: linear
  warmup: 0.1
trainer:
  max_epochs: 10

presets:
  tiny:
    backbone:
      pretrained: null
      pixels: {height: 48, width: 64, patch: 16}
      size:
        hidden_size: 64
        num_attention_heads: 4
        intermediate_size: 128
        num_hidden_layers: 2
        initializer_range: 0.1
      head_lr_scale: 1
    data: {batch_size: 32, micro_batch_size: null}
    optimiser: {lr: 3e-3}
    trainer: {max_epochs: 6, gradient_clip_val: 5.0}
  toy:
    backbone:
      tokeniser: vocab.txt
      dropout: 0.0
      pixels: {height: 24, width: 32, patch: 8}  # one patch for each cell of a scene
      mean: [0.933, 0.925, 0.894]  # the background, so that an empty cell is zero
      std: [0.25, 0.25, 0.25]
      size: {hidden_size: 48, intermediate_size: 96}
    data:
      batch_size: 64
      toy: {train_images: 15000}  # shapes are learnt late, and from many examples
    trainer: {max_epochs: 4}
