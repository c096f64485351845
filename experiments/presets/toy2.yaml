# The toy preset on the second version of the toy world, which can test more of both papers' claims.
preset: toy
data:
  toy: {version: 2}
  controls: true
  grounding: {occlusion: true}
