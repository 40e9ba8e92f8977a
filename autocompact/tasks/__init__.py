"""Task sets, their environments and grading."""
