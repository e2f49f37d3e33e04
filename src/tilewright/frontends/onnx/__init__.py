"""Imports ONNX models. Opset versions end here."""
