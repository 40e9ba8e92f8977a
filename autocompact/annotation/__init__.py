"""Judge-guided collection, in which a judge corrects the model's replies to make SFT data.

Read it in this order:

1. `judge`: the interface of a judge, and loading the one that a recipe names.
2. `protocol`: the rules that every verdict must keep to.
3. `model_judge`: a model as the judge, with `verdict_form` for its requests and `ledger` for its
   spending. `terminal_judge` asks a person instead.
4. `select`: which replies of a judged episode are trained on.
5. `export`: the examples' files and their data card.

`compressor_pairs` makes SFT examples of another kind, from an evaluation's compressor.
"""
