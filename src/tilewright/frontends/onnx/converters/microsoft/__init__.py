"""The operators of ONNX Runtime's own domain, composed from the standard ones."""
