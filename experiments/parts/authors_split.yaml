# The skills paper's exact split and references, from its authors' sc and scr files.
data:
  author_labels: true
mining:
  concepts: {source: authors}
  ccc_references: {selection: authors}
  skill_references: {selection: authors}
