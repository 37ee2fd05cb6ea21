"""Requests to send, read from files of several formats."""
