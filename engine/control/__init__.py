"""Chooses how deep to speculate."""
