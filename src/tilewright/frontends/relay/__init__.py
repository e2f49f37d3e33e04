"""Relay, as text or as built in Python, to a graph."""
