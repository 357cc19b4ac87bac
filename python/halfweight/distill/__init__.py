"""`halfweight distill`: prunes or quantizes a model while training it to answer as before, or trains its draft head.

`settings` and `workspace` are plain Python. The other modules need PyTorch and transformers, and `run` ties them
together.
"""
