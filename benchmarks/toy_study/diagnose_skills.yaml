# Why the two losses do not help on the toy world: the references, or the length of training?
experiment: vqa2_base_skills_concepts
overrides: [preset=toy, data.toy.evaluation_images=900, "data.sps=[]"]
seeds: [0]
holdouts: ["counting:animals"]
variants:
  Base: [regularisers.grounding=null, regularisers.skill=null]
  weight 1, CCC: [regularisers.grounding.weight=1, regularisers.skill.weight=1]
  weight 1, random: [regularisers.grounding.weight=1, regularisers.skill.weight=1, mining.ccc_references.selection=random]
  Base, 16 epochs:
    overrides: [regularisers.grounding=null, regularisers.skill=null, trainer.max_epochs=16]
    against: Base
  both, 16 epochs: {overrides: [trainer.max_epochs=16], against: "Base, 16 epochs"}
