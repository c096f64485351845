# Sweep: in neither paper: SUPS and the two NCE losses, apart and together, on substitutions and on novel splits.
#   make sweep NAME=both_methods ARGS="data.sps_root=/data/vqa-sps"
experiment: vqa2_base_sups_skills_concepts
holdouts: [null, "counting:animals", oven]
variants:
  Base: [regularisers.sups=null, regularisers.grounding=null, regularisers.skill=null]
  Base + SUPS: [regularisers.grounding=null, regularisers.skill=null]
  Base + NCE: [regularisers.sups=null]
  Base + SUPS + NCE: []
presets:
  toy:
    holdouts: [null, "counting:animals", sofa]
