"""Builds the networks of `benchmarks.families`, with seeded weights.

Widths are those of a published size, which each docstring names. Fewer layers repeat than there.
diffusers is imported where it is used, so that the zoo's own exports do without it.
"""

from contextlib import ExitStack, contextmanager

import torch
import transformers
from torch import nn

from benchmarks import convnets
from benchmarks.families import VOCABULARY


def _configured(kind, **settings):
    return kind(kind.config_class(**settings))


def _classifier(kind, **settings):
    return _configured(kind, num_labels=1000, **settings)


def _text_encoder(kind, layers, **settings):
    return _configured(kind, vocab_size=VOCABULARY, num_hidden_layers=layers, **settings)


def regnet():
    """Y, 4 GFLOP."""
    return _classifier(transformers.RegNetForImageClassification, depths=[2, 3, 4, 2])


def convnext():
    """Tiny."""
    return _classifier(transformers.ConvNextForImageClassification, depths=[2, 2, 4, 2])


def efficientnet():
    """B2."""
    scales = {"width_coefficient": 1.1, "depth_coefficient": 1.2, "hidden_dim": 1408}
    kind = transformers.EfficientNetForImageClassification
    model = _classifier(kind, image_size=260, depthwise_padding=[5, 8, 16], **scales)
    # Its own pool has a window far larger than the image, which OpenVINO refuses.
    model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
    return model


def mobilevit():
    """Small."""
    return _classifier(transformers.MobileViTForImageClassification)


def swin():
    """Tiny. PyTorch cannot export it with fused attention."""
    kind = transformers.SwinForImageClassification
    return _classifier(kind, depths=[2, 2, 2, 2], attn_implementation="eager")


def segformer():
    """B0."""
    return _configured(transformers.SegformerForSemanticSegmentation, num_labels=150)


def detr():
    """On ResNet-50."""
    trunk = transformers.ResNetConfig(depths=[1, 1, 2, 1], out_features=["stage4"])
    layers = {"encoder_layers": 2, "decoder_layers": 2}
    kind = transformers.DetrForObjectDetection
    return _configured(kind, backbone_config=trunk, num_labels=91, **layers)


def yolos():
    """Tiny."""
    widths = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
    kind = transformers.YolosForObjectDetection
    return _configured(kind, image_size=[416, 416], num_hidden_layers=6, num_labels=91, **widths)


def rt_detr():
    """On ResNet-18."""
    widths = [64, 128, 256, 512]
    trunk = transformers.RTDetrResNetConfig(
        layer_type="basic", depths=[1, 1, 1, 1], hidden_sizes=widths, out_indices=[2, 3, 4]
    )
    neck = {"encoder_in_channels": widths[1:], "hidden_expansion": 0.5}
    kind = transformers.RTDetrForObjectDetection
    return _configured(kind, backbone_config=trunk, decoder_layers=3, num_labels=80, **neck)


def conformer():
    """w2v-BERT 2.0. PyTorch cannot export it with fused attention."""
    kind = transformers.Wav2Vec2BertModel
    return _configured(kind, num_hidden_layers=1, attn_implementation="eager")


def hifigan():
    """SpeechT5's."""
    return _configured(transformers.SpeechT5HifiGan, initializer_range=0.03)


def encodec():
    """24 kHz, without the quantiser, whose choices a rounding error can change."""
    codec = _configured(transformers.EncodecModel)
    # With smaller norms than 1, the biases drown the recording long before the output.
    for name, parameter in codec.named_parameters():
        if name.endswith("weight.original0"):
            nn.init.ones_(parameter)
    return nn.Sequential(codec.encoder, codec.decoder)


def ast():
    """Base."""
    kind = transformers.ASTForAudioClassification
    return _configured(kind, max_length=512, num_hidden_layers=1, num_labels=527)


def albert():
    """Base."""
    widths = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
    return _text_encoder(transformers.AlbertModel, 4, **widths)


def deberta():
    """Version 3, base."""
    widths = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 3072}
    positions = {
        "relative_attention": True,
        "position_biased_input": False,
        "position_buckets": 256,
        "pos_att_type": ["p2c", "c2p"],
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
    }
    return _text_encoder(transformers.DebertaV2Model, 3, **widths, **positions)


def mobilebert():
    return _text_encoder(transformers.MobileBertModel, 8)


def modernbert():
    """Base. One layer attends to all tokens, and two to a window."""
    tokens = dict.fromkeys((f"{role}_token_id" for role in ("pad", "bos", "eos", "cls", "sep")), 0)
    return _text_encoder(transformers.ModernBertModel, 3, **tokens)


def clip_text():
    """ViT-B/32's."""
    return _text_encoder(transformers.CLIPTextModel, 8, bos_token_id=0, eos_token_id=1)


def ddpm():
    """CIFAR-10's."""
    from diffusers import UNet2DModel

    return UNet2DModel(
        block_out_channels=(128, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        attention_head_dim=None,
    )


def vae_decoder():
    """Stable Diffusion's. Each level has one block more than `layers_per_block`."""
    from diffusers.models.autoencoders.vae import Decoder

    widths = 128, 256, 512
    return Decoder(4, 3, ("UpDecoderBlock2D",) * len(widths), widths, layers_per_block=0)


def dit():
    """S/2."""
    from diffusers import DiTTransformer2DModel

    return DiTTransformer2DModel(6, 64, out_channels=8, num_layers=6)


_OWN = convnets.resnext, convnets.mobilenetv3, convnets.deeplab, convnets.esrgan, convnets.quartznet
_VISION = regnet, convnext, efficientnet, mobilevit, swin, segformer, detr, yolos, rt_detr
_SPEECH = conformer, hifigan, encodec, ast
_TEXT = albert, deberta, mobilebert, modernbert, clip_text
_BUILDERS = {
    build.__name__.replace("_", "-"): build
    for build in (*_OWN, *_VISION, *_SPEECH, *_TEXT, ddpm, vae_decoder, dit)
}


@torch.no_grad()
def seeded(name):
    """Biases and scales that begin as all 0 or all 1 get noise, or the exporter would drop them."""
    model = _BUILDERS[name]()
    for parameter in model.parameters():
        if parameter.min() == parameter.max():
            parameter += 0.02 * torch.randn_like(parameter)
    return model


@contextmanager
def fitting_norms(model):
    """Batch norms, frozen ones too, take their statistics from a run in this context. That keeps
    activations at a normal scale."""

    def fit(norm, inputs):
        channels = inputs[0].transpose(0, 1).flatten(1)
        norm.running_mean, norm.running_var = channels.mean(1), channels.var(1)

    with torch.no_grad(), ExitStack() as hooks:
        for norm in (part for part in model.modules() if hasattr(part, "running_var")):
            norm.weight.fill_(1)
            norm.bias.uniform_(0.1, 0.5)
            hooks.enter_context(norm.register_forward_pre_hook(fit))
        yield
