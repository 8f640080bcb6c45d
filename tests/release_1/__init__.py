"""Release 1's algorithm files and examples, as users have copied them. Never edit them."""
