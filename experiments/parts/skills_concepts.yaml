# Concept grounding and skill matching, in a separate update after a tenth of the task steps.
regularisers:
  grounding: {weight: 0.015625}
  skill: {weight: 0.015625}
auxiliary: {p_sep: 0.1, update: separate}
