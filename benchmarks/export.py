"""Exports one model of the zoo: `python -m benchmarks.export NAME BATCH PATH`.

Weights are the published ones from the Hugging Face hub, where it has them, and else seeded.
"""

import logging
import shutil
import sys
from pathlib import Path

import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model
from safetensors.torch import load_file
from torch import nn

from benchmarks import architectures, classics, families, networks, quantise, zoo


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*(projection if stride > 1 else ()))

    def forward(self, x):
        inner = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(inner)) + self.downsample(x)).relu()


def untrained_resnet18():
    """Its parts are named as in the published checkpoint."""
    model = nn.Sequential()
    model.conv1, model.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
    model.stem = nn.Sequential(nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    for number, (inputs, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        stage = nn.Sequential(BasicBlock(inputs, width), BasicBlock(width, width))
        model.add_module(f"layer{number}", stage)
    model.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model.fc = nn.Linear(512, 1000)
    return model


def resnet18():
    model = untrained_resnet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


def resnet50():
    return transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")


def mobilenetv2():
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False)
    model = transformers.MobileNetV2ForImageClassification(config)
    with architectures.fitting_norms(model):
        model.eval()(torch.randn(8, 3, 224, 224))
    return model


def bert():
    name = "google-bert/bert-base-uncased"
    return transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)


def vit():
    name = "google/vit-base-patch16-224"
    return transformers.AutoModelForImageClassification.from_pretrained(name)


def distilgpt2():
    name = "distilbert/distilgpt2"
    return transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)


class MainOutput(nn.Module):
    """Only the first output of a model, whose inputs have the given names."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        if len(inputs) == 1:
            result = self.model(*inputs)
        else:
            result = self.model(**dict(zip(self.names, inputs, strict=True)))
        return result if isinstance(result, torch.Tensor) else result[0]


MODELS = {
    build.__name__: build for build in (resnet18, resnet50, mobilenetv2, bert, vit, distilgpt2)
}
MODELS |= {"unet": networks.UNet, "tagger": networks.Tagger, "detector": networks.Detector}
# Only the older exporter lets a function name its operator, or a tensor decide the padding.
TRACED = ("detector", "encodec")


def network(name, inputs):
    if name not in families.NAMES:
        return MainOutput(MODELS[name](), list(inputs)).eval()
    model = MainOutput(architectures.seeded(name), list(inputs)).eval()
    with architectures.fitting_norms(model):
        model(*map(torch.from_numpy, families.sample_inputs(name, 2).values()))
    return model


def export_plain(name, batch, path):
    is_open = batch == "open"
    inputs = zoo.sample_inputs(name, 2 if is_open else int(batch))
    torch.onnx.export(
        network(name, inputs),
        tuple(map(torch.from_numpy, inputs.values())),
        path,
        input_names=list(inputs),
        output_names=["output"],
        dynamic_shapes=(({0: "batch"},) * len(inputs),) if is_open else None,
        dynamo=name not in TRACED,
        external_data=False,
        verbose=False,
    )


def optimise(source, path):
    """The optimiser reads the number of heads and their width from the graph."""
    onnx.save(optimize_model(str(source)).model, path, format="protobuf")


def export(name, batch, path):
    torch.manual_seed(0)
    partial = Path(path).with_suffix(".partial")
    if name in zoo.MINILM_FILES:
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", zoo.MINILM_FILES[name]), partial)
    elif name == "minilm-optimised":
        optimise(zoo.model_path("minilm"), partial)
    elif name == "minilm-int4":
        quantise.in_4_bits(zoo.model_path("minilm"), partial)
    elif name == "smollm-int4":
        quantise.in_4_bits(zoo.tool_folder("smollm") / "model.onnx", partial)
    elif name in zoo.DYNAMIC:
        quantise.dynamically(zoo.model_path(zoo.DYNAMIC[name]), partial)
    elif name in zoo.INT8:
        source = zoo.model_path(zoo.INT8[name], batch)
        quantise.statically(source, partial, reduce_range=name.endswith("int7"))
    elif name in zoo.CLASSICS:
        onnx.save(classics.with_random_weights(name), partial, format="protobuf")
    else:
        export_plain(name, batch, partial)
    partial.replace(path)


if __name__ == "__main__":
    logging.disable(logging.INFO)  # importing the quantiser turns on a line for each node
    export(*sys.argv[1:])
