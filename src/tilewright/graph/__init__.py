"""The typed graph of a model, and the passes over it."""
