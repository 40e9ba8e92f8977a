"""The policies that produce replies: a local model, a vLLM server, or a chat API."""
