"""ONNX's tensors as NumPy arrays."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.frontends.files import DataFiles
from tilewright.runtime.memory import Array, check_fits


def dtype_name(element_type: int) -> str:
    if element_type == onnx.TensorProto.STRING:
        return "string"
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(element_type).name
    except KeyError:
        return "undefined"


def read_tensor(
    tensor: onnx.TensorProto, files: DataFiles, raw_data: memoryview | None = None
) -> Array:
    """`raw_data` stands in for the tensor's own."""
    try:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return _read_external(tensor, files)
        if raw_data is not None:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            is_plain = dtype.name in dtypes.STORABLE and _bit_width(dtype) >= 8
            if is_plain and min(tensor.dims, default=0) >= 0:
                return np.frombuffer(raw_data, dtype).reshape(tensor.dims)
            tensor.raw_data = bytes(raw_data)  # ONNX's own reader unpacks fewer bits than 8
        return numpy_helper.to_array(tensor)
    except (KeyError, TypeError, ValueError) as error:
        raise Error(f"The tensor {tensor.name!r} is damaged: {error}") from None


def _bit_width(dtype: np.dtype[Any]) -> int:
    return dtypes.TINY.get(dtype.name, 8 * dtype.itemsize)


def read_sparse_tensor(sparse: onnx.SparseTensorProto, files: DataFiles) -> Array:
    values, positions = read_tensor(sparse.values, files), read_tensor(sparse.indices, files)
    check_fits(math.prod(sparse.dims) * values.itemsize, f"The tensor {sparse.values.name!r}")
    try:
        dense = np.zeros(sparse.dims, values.dtype)
        np.put(
            dense,
            positions
            if positions.ndim == 1
            else np.ravel_multi_index(tuple(positions.T), dense.shape),
            values,
        )
    except (IndexError, TypeError, ValueError) as error:
        raise Error(f"The tensor {sparse.values.name!r} is damaged: {error}") from None
    return dense


def _read_external(tensor: onnx.TensorProto, files: DataFiles) -> Array:
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(fields["location"])
    subject = f"The data of {tensor.name!r} is in the file {str(location)!r}"
    if files.folder is None:
        raise Error(
            f"{subject}, which was not loaded. Pass the model's path in place of its proto."
        )
    if location.anchor or ".." in location.parts:
        raise Error(f"{subject}, outside the model's folder. ONNX does not allow that.")
    path, offset = files.folder / location, int(fields.get("offset", 0))
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    length = -(-math.prod(tensor.dims) * _bit_width(dtype) // 8)
    if int(fields.get("length", length)) != length:
        raise ValueError(f"it has {fields['length']} bytes, where its shape needs {length}")
    if length == 0:
        return np.empty(tensor.dims, dtype)
    try:
        content = files.content(location)[offset : offset + length]
    except OSError as error:
        raise Error(f"{subject}, but {path}: {error.strerror}. Put it beside the model.") from None
    if len(content) < length:
        raise Error(f"{subject}, which is cut off. Download or export the model again.")
    if _bit_width(dtype) < 8:
        outline = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
        return read_tensor(outline, files, content.data)
    return content.view(dtype).reshape(tensor.dims)
