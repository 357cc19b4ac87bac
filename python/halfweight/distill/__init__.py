"""Prunes or quantizes a model while training it to answer as it did before: the work behind `halfweight distill`.

`settings` and `workspace` are plain Python. The other modules need PyTorch and transformers, and `run` ties them
together.
"""
