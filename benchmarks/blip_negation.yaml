# Does BLIP learn negation if it trains for longer and faster than in `blip_study`?
experiment: gqa_blip_probed
overrides: [preset=tiny, trainer.max_steps=-1, optimiser.lr=1e-3]
seeds: [1]
parallel: 2
variants:
  plain LoRA: []
  agreement on negation: [regularisers.agreement.view=negation, regularisers.agreement.weight=2.0]
