# The small preset for a slow CPU. SUPS needs: pip install '.[translate]'
preset: small
data:
  features:
    from_photos: {model: facebook/dinov2-small, side: 168}
mining:
  question_supports:
    translator: {outward_model: google-t5/t5-small, languages: [German, French], engine: ctranslate2}
