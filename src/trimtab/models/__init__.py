"""Stock transformers models: their files, their tokens, and the log-probabilities that they give."""
