"""The views of a message. Each is a group of features with its own range of the weight array."""

HEADER_WORDS, SUBJECT_WORDS, TEXT_WORDS, TEXT_GRAMS, FACT_PAIRS = range(5)
VIEWS = 5
BITS = 19  # Each view of the fused model has 2**BITS feature indices.
WORD_VIEWS = 3  # The naive Bayes models use only these, without pairs, header order and 4-grams.
