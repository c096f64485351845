# Pre-trained mPLUG-base with its published VQA recipe; there is none for GQA.
# For large: variant: large, pixels: {height: 336, width: 336, patch: 14}, and mplug_large.pth or mplug_large_v2.pth.
# For weights that were fine-tuned on questions, list those splits under `seen`.
backbone:
  type: mplug
  variant: base
  pixels: {height: 384, width: 384, patch: 16}
  pretrained:
    weights: https://alice-open.oss-cn-zhangjiakou.aliyuncs.com/mPLUG/mplug_base.pth
    seen: []  # captions only, though those of COCO and Visual Genome describe the benchmarks' photos
data:
  batch_size: 1024  # the published 128 on each of 8 GPUs
  micro_batch_size: 64
  eval_batch_size: 128
optimiser:
  lr: 3e-5
  weight_decay: 0.02
  schedule: cosine
  warmup: 0.054  # the published 400 steps, on GQA's balanced train split
  warmup_lr: 1e-5
  final_lr: 1e-6
trainer:
  max_epochs: 8
  gradient_clip_val: 1.0
  precision: bf16-mixed

presets:
  tiny:
    backbone:
      pretrained: null
      tokeniser: null
      beams: 1
      vision_lr_scale: 1.0
      pixels: {height: 48, width: 64, patch: 16}
      size:
        width: 96
        heads: 4
        feed_forward_width: 192
        text_layers: 1
        fusion_layers: 2
        stride: 1
        decoder_layers: 1
        vision_width: 96
        vision_heads: 4
        vision_layers: 1
        initializer_range: 0.05
    data: {batch_size: 32, micro_batch_size: null}
    optimiser: {lr: 2e-3, betas: [0.9, 0.98], warmup: 0.1, warmup_lr: 0.0}
    trainer: {max_epochs: 6, precision: 32-true}
  toy:
    backbone:
      tokeniser: vocab.txt
      dropout: 0.0
      max_answer_tokens: 4
      pixels: {height: 24, width: 32, patch: 8}  # one patch for each cell of a scene
      mean: [0.933, 0.925, 0.894]  # the background, so that an empty cell is zero
      size:
        width: 48
        feed_forward_width: 96
        text_layers: 0
        vision_width: 48
        vision_layers: 0
        fusion_layers: 3
        initializer_range: 0.1
    data:
      batch_size: 64
      toy: {train_images: 15000}
    optimiser: {lr: 3e-3, schedule: linear}
    trainer: {max_epochs: 6, gradient_clip_val: 5.0}
