# X-BERT has Base's size and recipe.
parts: [base]
backbone:
  type: xbert
presets:
  toy:
    trainer: {max_epochs: 4}
