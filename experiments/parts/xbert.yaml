# X-BERT has Base's size and recipe.
parts: [base_recipe]
backbone:
  type: xbert
presets:
  toy:
    trainer: {max_epochs: 4}
