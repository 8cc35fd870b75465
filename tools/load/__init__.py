"""Puts a running server under load: a soak, and a measure of the front's own cost."""
