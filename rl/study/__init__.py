"""Several runs: seeds side by side, comparing and tuning."""
