"""Linear layers and embedding tables."""
