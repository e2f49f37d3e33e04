"""Whole applications of ONNX Runtime, with Tilewright under them."""
