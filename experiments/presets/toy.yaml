# The tiny preset on the toy world, with nothing to download.
preset: tiny
data:
  toy: {}
  sps: [word, rare_word]
  features: {files: [toy_regions.tsv], extractor: toy, colour_order: RGB}
  batch_size: 64
mining:
  image_supports:
    encoder: {library: mean_features}
