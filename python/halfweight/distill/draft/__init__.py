"""Trains an EAGLE-3 head (Li et al., arXiv 2503.01840): one layer that guesses a model's next tokens."""
