# The same on the authors' own labels and references: the only exact split of the skills paper.
#   compvqa prepare vqa2_base_skills_concepts_authors --download-only   (says where their files go)
parts: [vqa2_base_skills_concepts, authors_split]
