# Sweep: Table 4 of the SUPS paper: the method and its two controls, on either modality and on both.
#   make sweep NAME=sups_ablation
experiment: gqa_lxmert_sups
variants:
  baseline: [regularisers.sups=null]
  DA question: [regularisers.sups.variant=da, regularisers.sups.modality=question]
  DA image: [regularisers.sups.variant=da, regularisers.sups.modality=image]
  DA both: [regularisers.sups.variant=da, regularisers.sups.modality=both]
  OSB question: [regularisers.sups.variant=osb, regularisers.sups.modality=question]
  OSB image: [regularisers.sups.variant=osb, regularisers.sups.modality=image]
  OSB both: [regularisers.sups.variant=osb, regularisers.sups.modality=both]
  SUPS question: [regularisers.sups.variant=sups, regularisers.sups.modality=question]
  SUPS image: [regularisers.sups.variant=sups, regularisers.sups.modality=image]
  SUPS both: [regularisers.sups.variant=sups, regularisers.sups.modality=both]
  SUPS both, aligned by token: # our extension
    overrides: [regularisers.sups.alignment=token]
    against: SUPS both
presets:
  toy:
    parallel: 2
    variants:
      SUPS both, shuffled: [regularisers.sups.shuffled=true]
      # Of 1e-3, 2e-3, 3e-3 and 6e-3, this has the highest HM on another world, data.toy.seed=1.
      baseline, tuned rate: [regularisers.sups=null, optimiser.lr=1e-3]
