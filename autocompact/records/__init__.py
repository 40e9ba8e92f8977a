"""What a run stores, and how it is read: journals, the run folder, segments and examples."""
