"""All the data of a run, in stages that each return another type.

`list_sources` → `Listings`, `open_vocabulary` → `Vocabulary`, and from these two `open_corpus` → `Corpus`.
"""
