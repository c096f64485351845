# Sweep: Table 1 of the skills paper: seven novel compositions.
#   make sweep NAME=skills_compositions
experiment: vqa2_base_skills_concepts
holdouts:
  - counting:animal
  - counting:animals
  - counting:vehicles
  - counting:electronics
  - colour:animal
  - colour:dishware
  - subcategory:vegetable
variants:
  Base: [regularisers.grounding=null, regularisers.skill=null]
  Base + both: []
  XNM: {experiment: vqa2_xnm}
  StackNMN: {experiment: vqa2_stacknmn}
  X-Att: {experiment: vqa2_xatt}
  X-BERT: {experiment: vqa2_xbert}

presets:
  toy:
    holdouts: ["counting:animals", "colour:dishware"]
