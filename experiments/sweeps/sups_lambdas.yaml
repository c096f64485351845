# Sweep: SUPS's unpublished loss weights, chosen on 5% of the training images. No test split is scored.
#   make sweep NAME=sups_lambdas
experiment: gqa_lxmert_sups
overrides: [data.set_aside=0.05, "data.evaluate=[val]", "data.sps=[]", data.ood=false]
variants:
  baseline: [regularisers.sups=null]
  q = v = 0.1, c = 0.1: [regularisers.sups.lambda_q=0.1, regularisers.sups.lambda_v=0.1, regularisers.sups.lambda_c=0.1]
  q = v = 0.1, c = 1.0: [regularisers.sups.lambda_q=0.1, regularisers.sups.lambda_v=0.1, regularisers.sups.lambda_c=1.0]
  q = v = 0.5, c = 0.1: [regularisers.sups.lambda_q=0.5, regularisers.sups.lambda_v=0.5, regularisers.sups.lambda_c=0.1]
  q = v = 0.5, c = 1.0: [regularisers.sups.lambda_q=0.5, regularisers.sups.lambda_v=0.5, regularisers.sups.lambda_c=1.0]
  q = v = 1.0, c = 0.1: [regularisers.sups.lambda_q=1.0, regularisers.sups.lambda_v=1.0, regularisers.sups.lambda_c=0.1]
  q = v = 1.0, c = 1.0: [regularisers.sups.lambda_q=1.0, regularisers.sups.lambda_v=1.0, regularisers.sups.lambda_c=1.0]
