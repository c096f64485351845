# An image-text-to-text model of transformers, asked without training. backbone.model names another.
backbone:
  type: zero_shot
optimiser:
  lr: 1.0 # unused
trainer:
  max_epochs: 0
presets:
  tiny:
    backbone:
      processor: {do_image_splitting: false}
