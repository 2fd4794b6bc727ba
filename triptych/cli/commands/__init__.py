"""One module per command. All load at start-up, so each imports its work inside its function."""
