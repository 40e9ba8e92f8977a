"""ACON's optimization of a compression guideline, in prompt space."""
