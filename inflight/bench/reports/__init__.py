"""A run's metrics and diagnosis, for the terminal and for files."""
