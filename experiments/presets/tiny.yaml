# Any experiment, shrunk to finish on two cores. Each part shrinks itself under its own `presets.tiny`.
data:
  num_workers: 0
mining:
  question_supports:
    source: file
    file: paraphrases.jsonl
  image_supports:
    encoder: {library: timm, model: resnet18.a1_in1k}
