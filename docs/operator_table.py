"""Rewrites the table in operators.md from the converters: `python docs/operator_table.py`."""

from pathlib import Path

import onnx

from tilewright.frontends.onnx import converters  # noqa: F401 (fills the registry)
from tilewright.frontends.onnx.functions import defining_schema
from tilewright.frontends.onnx.registry import (
    CONVERTERS,
    NEWEST_OPSET,
    OLDEST_OPSET,
    find_converter,
)

PAGE = Path(__file__).with_name("operators.md")
MICROSOFT = "com.microsoft."
HEADING = "## All operators\n"


def way(name, opset):
    if find_converter(name, opset):
        return "converter"
    return "function" if defining_schema(name, opset) else None


def table():
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    rows, missing = ["| Operator | Opsets | Built from |", "|---|---|---|"], []
    for name in sorted(names):
        opsets = [opset for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1) if way(name, opset)]
        if opsets:
            source = "a converter" if way(name, opsets[-1]) == "converter" else "ONNX's function"
            rows.append(f"| {name} | {opsets[0]} to {opsets[-1]} | {source} |")
        elif onnx.defs.has(name, NEWEST_OPSET):
            missing.append(name)
    contributed = [name.removeprefix(MICROSOFT) for name in CONVERTERS if MICROSOFT in name]
    unofficial = [name for name in CONVERTERS if "." not in name and name not in names]
    lists = {
        "From `com.microsoft`": contributed,
        "In the standard domain, from ONNX Runtime and from old models": unofficial,
        "Standard, but not supported": missing,
    }
    paragraphs = (f"{title}: {', '.join(sorted(own))}.\n" for title, own in lists.items())
    return "\n".join(["", *paragraphs, *rows, ""])


def page():
    introduction, _ = PAGE.read_text(encoding="utf-8").split(HEADING)
    return introduction + HEADING + table()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
