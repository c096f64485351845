# The skills paper's Base with its recipe.
parts: [base_recipe]
backbone:
  type: base

presets:
  small:
    backbone: {attention: full, standardise: true}
