"""Demonstrations: episodes that were played earlier, in Minari's format or as plain arrays."""
