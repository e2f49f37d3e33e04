"""The zoo's quantised models, made from its float ones with ONNX Runtime's tools."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

_CALIBRATION_IMAGES = 8


class _Noise(quantization.CalibrationDataReader):
    """Like the benchmark's own input, which is not among them."""

    def __init__(self):
        shape = (_CALIBRATION_IMAGES, 1, 3, 224, 224)
        self._images = iter(np.random.default_rng(1).standard_normal(shape, np.float32))

    def get_next(self):
        return next(({"pixel_values": image} for image in self._images), None)


def statically(source, path, *, reduce_range):
    with TemporaryDirectory() as folder:
        result = Path(folder, "model.onnx")
        quantization.quantize_static(
            source,
            result,
            _Noise(),
            per_channel=True,
            reduce_range=reduce_range,
            activation_type=quantization.QuantType.QUInt8,
        )
        path.write_bytes(result.read_bytes())


def dynamically(source, path):
    """ONNX cannot infer the types of what ONNX Runtime's own operators give."""
    with TemporaryDirectory() as folder:
        result = Path(folder, "model.onnx")
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(source, result, extra_options=options)
        path.write_bytes(result.read_bytes())


def in_4_bits(source, path):
    quantiser = MatMulNBitsQuantizer(onnx.load(source))
    quantiser.process()
    onnx.save(quantiser.model.model, path, format="protobuf")
