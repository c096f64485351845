# Pre-trained but small, for real photos on a laptop. None of these models has seen a VQA label.
preset: tiny
data:
  controls: true
  features:
    source: photos
    from_photos: {library: transformers, model: google/siglip-base-patch16-224, grid: 4, whole_photo: true, fast: true}
    dtype: float16
mining:
  question_supports:
    source: translator
    translator:
      model: google/flan-t5-base
      english: English
      languages: [German, French, Romanian]
      prompt: "translate {source} to {target}: {text}"
      beams: 1
      max_tokens: 32
  image_supports:
    encoder: {library: whole_photo}
  concepts: {min_noun_share: 0.3}
  ccc_references:
    image_encoder: {library: whole_photo}
