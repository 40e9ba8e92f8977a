"""The quickstart's tiny world: tasks, judge and base model."""
