"""Processors and their instructions as data, and what the system says of this machine."""
