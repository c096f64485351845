# Any experiment, shrunk to finish on two cores. Each part shrinks itself under its own `presets.tiny`.
data:
  num_workers: 0
  features:
    from_photos: {model: resnet18.a1_in1k, grid: 4}
mining:
  question_supports: {source: file, file: paraphrases.jsonl}
  image_supports:
    encoder: {library: timm, model: resnet18.a1_in1k}
  ccc_references:
    text_encoder: {model: sentence-transformers/all-MiniLM-L6-v2}
    image_encoder: {model: resnet18.a1_in1k}
  skill_references:
    text_encoder: {model: sentence-transformers/all-MiniLM-L6-v2}
