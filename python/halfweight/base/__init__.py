"""Small helpers that the other packages share. Nothing here knows about models."""
