"""Predicts how models scale to more cores than this machine has."""
