"""The HTTP server: one app and one guard, with a folder for each protocol."""
