# Sweep: Figure 4 of the SUPS paper: the number of supports, one modality at a time. The values of K are ours.
#   make sweep NAME=sups_k
experiment: gqa_lxmert_sups
variants:
  baseline: [regularisers.sups=null]
  K_q 1: [regularisers.sups.modality=question, regularisers.sups.k_q=1]
  K_q 5: [regularisers.sups.modality=question, regularisers.sups.k_q=5]
  K_q 10: [regularisers.sups.modality=question, regularisers.sups.k_q=10]
  K_q 15: [regularisers.sups.modality=question, regularisers.sups.k_q=15]
  K_v 1: [regularisers.sups.modality=image, regularisers.sups.k_v=1]
  K_v 5: [regularisers.sups.modality=image, regularisers.sups.k_v=5]
  K_v 10: [regularisers.sups.modality=image, regularisers.sups.k_v=10]
  K_v 15: [regularisers.sups.modality=image, regularisers.sups.k_v=15]
