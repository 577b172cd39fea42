"""Welter in transformers."""
