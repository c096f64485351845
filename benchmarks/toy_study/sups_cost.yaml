# Why SUPS costs accuracy in `sups_study` with preset=toy2: one of its three terms, or the length of training?
experiment: vqa2_base_sups
overrides:
  - preset=toy2
  - data.controls=false
  - data.grounding.max_cases=0
  - data.sps=[word]
  - checkpoint.report=last
  - backbone.attention=full
seeds: [0, 1]
variants:
  baseline: [regularisers.sups=null]
  SUPS: []
  question term alone: [regularisers.sups.modality=question, regularisers.sups.lambda_c=0]
  image term alone: [regularisers.sups.modality=image, regularisers.sups.lambda_c=0]
  contrastive term alone: [regularisers.sups.lambda_q=0, regularisers.sups.lambda_v=0]
  baseline for 24 epochs: [regularisers.sups=null, trainer.max_epochs=24]
  SUPS for 24 epochs: {overrides: [trainer.max_epochs=24], against: baseline for 24 epochs}
