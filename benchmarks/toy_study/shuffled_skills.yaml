# Why do shuffled references gain in `skills_study` with preset=toy2? These are its settings, with other seeds.
#   PYTHONPATH=benchmarks/toy_study compvqa sweep benchmarks/toy_study/shuffled_skills.yaml
experiment: vqa2_base_novel
seeds: [3, 4, 5]
holdouts: ["counting:animals"]
overrides:
  - preset=toy2
  - data.sps=[]
  - backbone.attention=full
  - auxiliary.p_sep=0.2
  - trainer.max_epochs=16
  - data.toy.evaluation_images=1400
  # These only save time.
  - trainer.check_val_every_n_epoch=16
  - data.controls=false
  - data.grounding.max_cases=0
  - data.grounding.occlusion=false
variants:
  Base: []
  shuffled grounding: [regularisers.grounding.weight=0.25, regularisers.grounding.shuffled=true]
  shuffled grounding, labelled rows:
    - regularisers.grounding.type=skills_controls.LabelledGrounding
    - regularisers.grounding.weight=0.25
    - regularisers.grounding.shuffled=true
  # Nothing tells the positive from the negatives here, so all that can be learnt is which word is the concept.
  nouns only:
    - regularisers.grounding.type=skills_controls.LabelledGrounding
    - regularisers.grounding.weight=0.25
    - regularisers.grounding.shuffled=true
    - mining.ccc_references.selection=random
  empty steps: [regularisers.empty.type=skills_controls.EmptySteps]
