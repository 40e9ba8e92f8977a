"""Task sets, in each of their row schemas."""
