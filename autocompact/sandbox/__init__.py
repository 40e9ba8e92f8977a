"""Sandboxes, in which a model's commands run: Docker, bubblewrap and Apptainer."""
