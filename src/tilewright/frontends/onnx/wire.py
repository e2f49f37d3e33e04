"""Takes the initialisers' bytes out of a serialised model, so that protobuf never copies them.

Parsing a model whole would hold each weight three times: in the file, the message and an array.
"""

from onnx import GraphProto, ModelProto, TensorProto

from tilewright.frontends.onnx.fields import DELIMITED, fields


def parse_without_weights(content: memoryview) -> tuple[ModelProto, list[memoryview | None]]:
    """The model, and the `raw_data` that each initialiser of its main graph would have."""
    model, weights = ModelProto(), []
    for graph in _merge_all_but(model, content, ModelProto.GRAPH_FIELD_NUMBER):
        for tensor in _merge_all_but(model.graph, graph, GraphProto.INITIALIZER_FIELD_NUMBER):
            initialiser = model.graph.initializer.add()
            found = _merge_all_but(initialiser, tensor, TensorProto.RAW_DATA_FIELD_NUMBER)
            weights.append(found[-1] if found else None)
    return model, weights


def _merge_all_but(
    message: ModelProto | GraphProto | TensorProto, content: memoryview, number: int
) -> list[memoryview]:
    """Gives the payloads of the field with that number."""
    kept, payloads, position = [], [], 0
    for tag, start, payload, end in fields(content):
        if tag == number << 3 | DELIMITED:
            kept.append(content[position:start])
            payloads.append(content[payload:end])
            position = end
    message.MergeFromString(b"".join([*kept, content[position:]]))
    return payloads
