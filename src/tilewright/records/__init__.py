"""Tuning records: what the tuner measured and chose, as JSON Lines."""
