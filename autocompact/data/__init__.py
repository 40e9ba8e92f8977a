"""From episodes to training data: segments, filters, and the form in which examples are stored."""
