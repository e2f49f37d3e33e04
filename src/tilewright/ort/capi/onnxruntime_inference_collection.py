"""What ONNX Runtime defines in Python."""

from tilewright.ort.binding import IOBinding
from tilewright.ort.session import InferenceSession
from tilewright.ort.values import OrtDevice, OrtValue

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtDevice", "OrtValue", "Session"]
