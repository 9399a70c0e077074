"""The memory model: what each rank holds in each phase of a step."""
