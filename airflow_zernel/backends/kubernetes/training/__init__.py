"""The strategy for training jobs, whose pods we build and in which our agent runs."""
