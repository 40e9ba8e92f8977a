"""The Ray runtime: verl, DeepSpeed and vLLM."""
