# Four trials each for Base and for the two losses, on the development world. The highest Overall wins.
experiment: vqa2_base_skills_concepts
overrides: [preset=toy, data.toy.seed=1]
seeds: [0]
holdouts: ["counting:animals", sofa]
variants:
  Base, lr 2e-3: [regularisers.grounding=null, regularisers.skill=null]
  Base, lr 1e-3: [regularisers.grounding=null, regularisers.skill=null, optimiser.lr=1e-3]
  Base, lr 4e-3: [regularisers.grounding=null, regularisers.skill=null, optimiser.lr=4e-3]
  Base, lr 8e-3: [regularisers.grounding=null, regularisers.skill=null, optimiser.lr=8e-3]
  both, weight 1/64, p_sep 0.1: []
  both, weight 1/64, p_sep 0.5: [auxiliary.p_sep=0.5]
  both, weight 1, p_sep 0.1: [regularisers.grounding.weight=1, regularisers.skill.weight=1]
  both, weight 1, p_sep 0.5: [regularisers.grounding.weight=1, regularisers.skill.weight=1, auxiliary.p_sep=0.5]
