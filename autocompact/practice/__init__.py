"""The quickstart's toy tasks, judge and models, which run on a CPU. Read it in this order:

1. `tasks`: generated repositories, on which compacting at the right moment pays.
2. `judge`: a judge made of fixed rules.
3. `demonstrator`: the scripted agents that the practice models imitate.
4. `pretrain`: builds the tokenizer, and trains those models.
"""
