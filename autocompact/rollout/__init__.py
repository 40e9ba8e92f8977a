"""Many episodes: the run folder, concurrency and retries."""
