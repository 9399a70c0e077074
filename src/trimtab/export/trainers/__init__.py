"""A recipe as a job for another trainer. Nothing here imports torch."""
