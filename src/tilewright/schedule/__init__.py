"""Schedules: how a tensor expression becomes loops."""
