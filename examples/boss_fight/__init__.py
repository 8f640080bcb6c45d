"""A small live game to try screen-driven training on."""
