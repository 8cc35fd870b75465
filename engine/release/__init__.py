"""Releases, and the moves between them while serving."""
