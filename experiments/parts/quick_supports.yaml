# Cheaper question supports than the paper's: 4 of its 24 languages, greedy decoding, and CTranslate2 in int8.
mining:
  question_supports:
    translator:
      languages: [de_DE, fr_XX, es_XX, ru_RU]
      beams: 1
      engine: ctranslate2
