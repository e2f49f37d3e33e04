"""The auto-tuner. docs/tuning.md describes how it searches, measures and decides."""
