# The published training set for GRPO. Its tasks run in Docker images.
hub: SWE-Gym/SWE-Gym
