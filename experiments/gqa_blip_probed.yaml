# BLIP-VQA with LoRA on GQA, probed on testdev at the end. It is the baseline of the sweep blip_study.
#   make exp NAME=gqa_blip_probed
parts: [gqa_blip]
data:
  evaluate: [testdev]
  probes: [synonym_taught, synonym_untaught, order, negation, mirror, entailed]
  grounding: {max_cases: 0}
checkpoint: {report: last}

presets:
  tiny:
    data: {eval_batch_size: 128}
    trainer: {max_steps: 96}
    checkpoint: {every_n_steps: 16}
