# Base with counting x {animals} held out: the baseline of the skills paper.
#   make exp NAME=vqa2_base_novel ARGS="data.holdout=oven"
# `compvqa holdouts vqa2_base_novel` lists the paper's 17 settings.
parts: [vqa2_base]

data:
  holdout: counting:animals
