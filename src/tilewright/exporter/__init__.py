"""Exports a model as a C library that needs neither Python nor LLVM."""
