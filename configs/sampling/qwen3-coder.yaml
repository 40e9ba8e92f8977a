# The sampling that Qwen3-Coder's model card recommends. The published evaluation names none, so
# using it is our choice.
models: qwen3-coder-(30b|480b)  # A pattern for the name of the model, or of one that it came from.
temperature: 0.7
top_p: 0.8
request: {top_k: 20, repetition_penalty: 1.05}
