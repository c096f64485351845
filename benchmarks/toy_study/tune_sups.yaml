# Four trials each for LXMERT and for SUPS, on a development world that the study never uses. The highest HM wins.
experiment: gqa_lxmert_sups
overrides: [preset=toy, data.toy.seed=1]
seeds: [0]
variants:
  baseline, lr 3e-3: [regularisers.sups=null]
  baseline, lr 1e-3: [regularisers.sups=null, optimiser.lr=1e-3]
  baseline, lr 2e-3: [regularisers.sups=null, optimiser.lr=2e-3]
  baseline, lr 6e-3: [regularisers.sups=null, optimiser.lr=6e-3]
  SUPS 0.5 0.5 1: []
  SUPS 0.1 0.1 1: [regularisers.sups.lambda_q=0.1, regularisers.sups.lambda_v=0.1]
  SUPS 0.5 0.1 1: [regularisers.sups.lambda_v=0.1]
  SUPS 0.5 0.5 0.1: [regularisers.sups.lambda_c=0.1]
