"""Networks of other families than the zoo's, which show whether the default schedules generalise.

Rules may be fitted to FITTING. HELD_OUT is only for reporting: a rule that is changed after a look
at one of its profiles spoils it. `benchmarks.architectures` builds the networks.
"""

from typing import NamedTuple

import numpy as np

from benchmarks import store

VOCABULARY = 8000  # the table's height costs no time, and real ones would fill most of each file


class Input(NamedTuple):
    """Normal noise, or else integers that are drawn from `values`."""

    shape: tuple[int, ...]  # without the batch
    values: range | None = None

    def sample(self, batch, random):
        if self.values is None:
            return random.standard_normal((batch, *self.shape), np.float32)
        return random.choice(self.values, (batch, *self.shape)).astype(np.int64)


def _image(side):
    return {"pixel_values": Input((3, side, side))}


def _text(length):
    mask = Input((length,), range(1, 2))
    return {"input_ids": Input((length,), range(VOCABULARY)), "attention_mask": mask}


_TIMESTEP, _CLASS = Input((), range(100)), Input((), range(1000))

# The two halves take turns down this list, so add to it in pairs.
_INPUTS = {
    # Vision
    "resnext": _image(224),
    "regnet": _image(224),
    "convnext": _image(224),
    "efficientnet": _image(260),
    "mobilenetv3": _image(512),
    "mobilevit": _image(256),
    "swin": _image(224),
    "segformer": _image(384),
    "deeplab": _image(256),
    "esrgan": _image(64),
    # Detection
    "detr": _image(384),
    "yolos": _image(416),
    "rt-detr": _image(320),
    # Speech
    "conformer": {"input_features": Input((250, 160))},
    "hifigan": {"spectrogram": Input((32, 80))},
    "encodec": {"input_values": Input((1, 48_000))},
    "ast": {"input_values": Input((512, 128))},
    "quartznet": {"spectrogram": Input((64, 1000))},
    # Text
    "albert": _text(128),
    "deberta": _text(128),
    "mobilebert": _text(384),
    "modernbert": _text(256),
    "clip-text": _text(77),
    # Diffusion
    "ddpm": {"sample": Input((3, 32, 32)), "timestep": _TIMESTEP},
    "vae-decoder": {"sample": Input((4, 16, 16))},
    "dit": {"hidden_states": Input((4, 32, 32)), "timestep": _TIMESTEP, "class_labels": _CLASS},
}
NAMES = tuple(_INPUTS)
FITTING, HELD_OUT = NAMES[::2], NAMES[1::2]


def model_path(name):
    return store.exported(name)


def sample_inputs(name, batch=1):
    random = np.random.default_rng(0)
    return {key: each.sample(batch, random) for key, each in _INPUTS[name].items()}
