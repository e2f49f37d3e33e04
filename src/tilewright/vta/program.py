"""One run of the accelerator, as the text that a kernel carries. Saved models hold it."""

import json
from base64 import b64decode, b64encode
from dataclasses import asdict, dataclass
from functools import lru_cache

from tilewright.backend import Error
from tilewright.vta.configuration import Configuration
from tilewright.vta.instructions import decode

_VERSION = 1


@dataclass(frozen=True)
class Program:
    configuration: Configuration
    code: bytes
    micro_ops: bytes  # they lie at the start of DRAM
    addresses: tuple[int, ...]  # in DRAM, of each array that a run is given

    def __str__(self) -> str:
        return "\n".join(map(str, decode(self.code, self.configuration)))

    def as_text(self) -> str:
        binary = [b64encode(part).decode() for part in (self.code, self.micro_ops)]
        return json.dumps([_VERSION, asdict(self.configuration), *binary, self.addresses])


@lru_cache(maxsize=256)
def program_from(text: str) -> Program:
    version, *parts = json.loads(text)
    if version > _VERSION:
        raise Error("The model's code for VTA is from a later Tilewright. Upgrade Tilewright.")
    settings, code, micro_ops, addresses = parts
    return Program(
        Configuration(**settings), b64decode(code), b64decode(micro_ops), tuple(addresses)
    )
