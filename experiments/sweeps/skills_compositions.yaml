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

presets:
  toy:
    holdouts: ["counting:animals", "colour:dishware"]
