"""Chooses an algorithm and its settings from an environment's spaces and from a few random episodes."""
