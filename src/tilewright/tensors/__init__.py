"""Tensor expressions: what a kernel computes, with no word on how."""
