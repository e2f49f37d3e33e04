"""Speed and memory, as ratios against ONNX Runtime and OpenVINO. See docs/performance.md."""
