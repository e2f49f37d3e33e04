"""ONNX Runtime's exceptions. Each is a `tilewright.Error` too."""

from typing import ClassVar

from tilewright.errors import Error

__all__ = [
    "DeviceReset", "EPFail", "EngineError", "Fail", "InvalidArgument", "InvalidGraph",
    "InvalidProtobuf", "ModelLoadCanceled", "ModelLoaded", "ModelRequiresCompilation", "NoModel",
    "NoSuchFile", "NotFound", "NotImplemented", "RuntimeException",
]  # fmt: skip


class _Status(Error):
    """Applications look for the status in the message."""

    status: ClassVar[str | None] = None

    def __str__(self) -> str:
        prefix = f"[ONNXRuntimeError] : {self.status} : " if self.status else ""
        return prefix + super().__str__()


class Fail(_Status):
    status = "1 : FAIL"


class InvalidArgument(_Status):
    status = "2 : INVALID_ARGUMENT"


class NoSuchFile(_Status):
    status = "3 : NO_SUCHFILE"


class InvalidProtobuf(_Status):
    status = "7 : INVALID_PROTOBUF"


class NotImplemented(_Status):
    status = "9 : NOT_IMPLEMENTED"


# Applications catch these, though nothing here raises them.
class DeviceReset(_Status): ...


class EPFail(_Status): ...


class EngineError(_Status): ...


class InvalidGraph(_Status): ...


class ModelLoadCanceled(_Status): ...


class ModelLoaded(_Status): ...


class ModelRequiresCompilation(_Status): ...


class NoModel(_Status): ...


class NotFound(_Status): ...


class RuntimeException(_Status): ...


# For the mistakes to which ONNX Runtime answers with one of Python's own exceptions.
class WrongValue(Error, ValueError): ...


class WrongType(Error, TypeError): ...


class WrongUse(Error, RuntimeError): ...


class AbsentName(Error, AttributeError): ...
