"""Times engines against each other, for `tilewright race` and for the benchmarks."""
