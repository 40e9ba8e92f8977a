"""One episode: the loop, its window and its tools."""
