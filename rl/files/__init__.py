"""Reading text and CSV files, and writing files whole."""
