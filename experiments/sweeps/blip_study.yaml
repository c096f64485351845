# Sweep: what makes BLIP consistent? SUPS against its rivals. The protocol is in docs/results.md.
#   make sweep NAME=blip_study ARGS="data.root=/data/gqa data.carets_root=/data/carets"
# With preset=tiny, it is the short study on a sample of GQA.
experiment: gqa_blip_probed
overrides: [mining.question_supports.source=lexicon, mining.question_supports.synonyms=taught]
seeds: [1, 2, 3]
tuning:
  seeds: [0]
  overrides: ["data.evaluate=[val]", "data.probes=[synonym_taught,negation]", data.carets_root=null]
best_by: [val, synonym_taught inconsistent, negation inconsistent]
variants:
  plain LoRA: []
  agreement on probes:
    overrides: ["regularisers.agreement.view=[synonym_taught,order,negation]"]
    grid: {regularisers.agreement.weight: &weights [0.5, 2.0]}
  SUPS question:
    overrides: [regularisers.sups.modality=question, regularisers.sups.k_q=3]
    grid: {regularisers.sups.lambda_q: *weights}
  SUPS both:
    overrides:
      - regularisers.sups.k_q=3
      - regularisers.sups.k_v=3
      - regularisers.sups.lambda_v=${regularisers.sups.lambda_q}
    grid: {regularisers.sups.lambda_q: *weights}
  SUPS question, shuffled:
    overrides: [regularisers.sups.modality=question, regularisers.sups.k_q=3, regularisers.sups.shuffled=true]
    grid: {regularisers.sups.lambda_q: *weights}
  augmentation:
    overrides: [regularisers.sups.variant=da, regularisers.sups.modality=question]
    grid: {regularisers.sups.lambda_q: *weights}
  agreement on paraphrases:
    overrides: [regularisers.agreement.view=paraphrase]
    grid: {regularisers.agreement.weight: *weights}
  R-Drop:
    overrides: [regularisers.agreement.view=dropout, backbone.lora.lora_dropout=0.1]
    grid: {regularisers.agreement.weight: *weights}

presets:
  tiny:
    parallel: 2
    tuning:
      overrides:
        - data.evaluate=[val]
        - data.probes=[synonym_taught,negation]
        - data.carets_root=null
        - trainer.max_steps=48
