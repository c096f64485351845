# LXMERT's released GQA weights, scored without training: a first check of a new machine.
#   compvqa eval gqa_lxmert_released
# Others report 59.29 on testdev for these weights.
parts: [gqa_lxmert]

data:
  evaluate: [testdev]
  answers:
    file: https://raw.githubusercontent.com/airsplay/lxmert/master/data/gqa/trainval_label2ans.json
    digest: "3ba2e3668760dfcfcfe4"
backbone:
  pretrained:
    weights: unc-nlp/lxmert-gqa-uncased
    answers: ${data.answers.file}
trainer:
  max_epochs: 0

presets:
  tiny:
    data:
      answers: {file: null, digest: null}
