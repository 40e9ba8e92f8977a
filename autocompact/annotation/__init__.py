"""Judge-guided collection."""
