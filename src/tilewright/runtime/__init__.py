"""Runs compiled models. It imports nothing from the compiler."""
