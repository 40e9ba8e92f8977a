"""From a patch to a reward."""
