"""Importers, each from one model format to a graph."""
