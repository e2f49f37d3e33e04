"""Each engine behind one interface: open a model, and get a function from inputs to outputs.

`shapes` pins the inputs, or is None to leave them open. Imports are local, so that a process loads
only the engine that it measures.
"""

from pathlib import Path


class Unsupported(Exception):
    """A peer lacks an operator of the model."""


def peak_bytes():
    """Of this process. getrusage would count the parent's peak too."""
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(status["VmHWM"].split()[0])


def tilewright(path, threads, shapes, **options):
    import tilewright as tw

    if path.suffix == ".tw":
        module = tw.load(path, threads=threads)
    else:
        module = tw.compile(path, threads=threads, shapes=shapes, **options)
    return lambda feed: list(module.run(feed).values())


def onnxruntime(path, threads, shapes):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def openvino(path, threads, shapes, precision="f32"):
    import openvino

    core = openvino.Core()
    try:
        model = core.read_model(path)
    except RuntimeError as error:
        if "OpConversionFailure" not in str(error):
            raise
        raise Unsupported(f"OpenVINO cannot read {path.name}, and is left out.") from error
    if shapes:
        model.reshape(shapes)
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,  # or else it picks bf16 where the CPU has that
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda feed: list(request.infer(feed, share_inputs=True).values())


PEERS = (onnxruntime, openvino)
