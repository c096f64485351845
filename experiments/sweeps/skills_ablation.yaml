# Sweep: Table 3 of the skills paper: each loss alone, both, and the MLM control.
# The paper does not name its hold-outs. Its concept averages match these three; the counting ones are our choice.
#   make sweep NAME=skills_ablation
experiment: vqa2_base_skills_concepts
holdouts:
  - counting:animals
  - counting:vehicles
  - counting:electronics
  - fruit
  - skateboarder
  - oven
variants:
  Base: [regularisers.grounding=null, regularisers.skill=null]
  Base + MLM: [regularisers.grounding=null, regularisers.skill=null, regularisers.mlm.rate=0.15]
  Base + skill: [regularisers.grounding=null]
  Base + grounding: [regularisers.skill=null]
  Base + both: []

presets:
  toy:
    holdouts: ["counting:animals", sofa]
    parallel: 2
    overrides: [data.toy.evaluation_images=900, "data.sps=[]"] # so that each novel split has 200 questions
    variants:
      Base + both, shuffled: [regularisers.grounding.shuffled=true, regularisers.skill.shuffled=true]
