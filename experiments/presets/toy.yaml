# The tiny preset on the toy world, with nothing to download.
preset: tiny
data:
  toy: {}
  sps: [word, visual_entity, referent, rare_word]
  features: {files: [toy_regions.tsv], extractor: toy, colour_order: RGB}
  batch_size: 64
  concept_groups:
    animals: [dog, cat, horse, sheep]
    vehicles: [car, bus, truck, bike]
mining:
  image_supports:
    encoder: {library: mean_features}
  concepts: {source: file, file: concepts.txt}
  ccc_references:
    text_encoder: {library: bag_of_words}
    image_encoder: {library: mean_features}
  skill_references:
    text_encoder: {library: bag_of_words}
