"""The networks of relay.testing."""

import math

import numpy as np
import pytest
from models import assert_close
from relay_cases import convolve, normal

from tilewright import tvm
from tilewright.tvm import relay
from tilewright.tvm.relay import testing

# Each with its arguments, its result's shape, and the number of learnt values that is published for
# it, where there is one.
NETWORKS = [
    ("resnet", {}, (1, 1000), None),
    ("resnet", {"num_layers": 50, "image_shape": (40, 40, 3), "layout": "NHWC"}, (1, 1000), None),
    ("resnet", {"num_layers": 20, "image_shape": (1, 28, 28), "num_classes": 10}, (1, 10), None),
    ("resnet_3d", {"image_shape": (3, 4, 40, 40)}, (1, 1000), None),
    ("mobilenet", {}, (1, 1000), 4_231_976),
    ("mobilenet", {"image_shape": (32, 32, 3), "layout": "NHWC"}, (1, 1000), 4_231_976),
    ("vgg", {"batch_size": 1, "image_shape": (3, 32, 32), "batch_norm": True}, (1, 1000), None),
    ("squeezenet", {}, (1, 1000), 1_248_424),
    ("squeezenet", {"version": "1.1"}, (1, 1000), 1_235_496),
    ("inception_v3", {}, (1, 1000), 23_834_568),
    ("mlp", {"batch_size": 3}, (3, 10), 109_386),
    ("densenet", {"batch_size": 1}, (1, 1000), 7_978_856),
    ("dqn", {"batch_size": 2}, (2, 18), 1_693_362),
    ("dqn", {"batch_size": 2, "image_shape": (84, 84, 4), "layout": "NHWC"}, (2, 18), 1_693_362),
    ("dcgan", {"batch_size": 2, "ngf": 8}, (2, 3, 64, 64), None),
    ("dcgan", {"batch_size": 2, "ngf": 8, "layout": "NHWC"}, (2, 64, 64, 3), None),
    ("lstm", {"iterations": 3, "num_hidden": 5}, (1, 5), 720),
    ("synthetic", {}, (1, 3, 24, 12), None),
]
IDS = [f"{name}-{number}" for number, (name, *_) in enumerate(NETWORKS)]


def output(module, params, data, opt_level=3):
    with tvm.transform.PassContext(opt_level):
        return relay.create_executor("graph", module, params=params).evaluate()(data).numpy()


@pytest.mark.parametrize(("name", "arguments", "shape", "count"), NETWORKS, ids=IDS)
def test_a_network_survives_the_text(name, arguments, shape, count):
    module, params = getattr(testing, name).get_workload(**arguments)
    assert module["main"].ret_type.shape == shape
    assert [var.name_hint for var in module["main"].params] == ["data", *params]
    learnt = sum(math.prod(array.shape) for key, array in params.items() if "moving" not in key)
    assert count in (None, learnt)
    assert tvm.parser.fromtext(module.astext()).astext() == module.astext()


@pytest.mark.full
@pytest.mark.parametrize(("name", "arguments", "shape", "count"), NETWORKS, ids=IDS)
def test_a_network_runs_as_it_does_unoptimised(name, arguments, shape, count):
    module, params = getattr(testing, name).get_workload(**arguments)
    data = normal(*module["main"].params[0].checked_type.shape)
    parsed = relay.parse(module.astext())
    assert_close(output(parsed, params, data), output(module, params, data, opt_level=0), 1e-4)


def test_resnet18_gives_the_numbers_in_tvms_quick_start():
    module, params = testing.resnet.get_workload()
    data = np.random.uniform(-1, 1, (1, 3, 224, 224)).astype("float32")  # as the seed left it
    published = [0.00089283, 0.00103331, 0.0009094, 0.00102275, 0.00108751, 0.00106737]
    np.testing.assert_allclose(output(module, params, data)[0, :6], published, atol=1e-8, rtol=0)


@pytest.mark.full
def test_resnet18_matches_pytorch():
    torch = pytest.importorskip("torch")
    from benchmarks import preactivation

    module, params = preactivation.workload()
    data = normal(1, 3, 224, 224)
    with torch.no_grad():
        expected = preactivation.in_torch(params)(torch.tensor(data)).numpy()
    assert expected.max() > 20 * expected.min()
    np.testing.assert_allclose(output(module, params, data), expected, rtol=1e-4)


def test_the_small_networks_against_numpy():
    module, params = testing.dqn.get_workload(2)
    weights, x = {name: array.numpy() for name, array in params.items()}, normal(2, 4, 84, 84)
    y = x
    for number, stride in enumerate((4, 2, 1), start=1):
        y = convolve(y, weights[f"conv{number}_weight"], stride).clip(0)
    y = (y.reshape(2, -1) @ weights["dense1_weight"].T).clip(0) @ weights["dense2_weight"].T
    assert_close(output(module, params, x), y)

    module, params = testing.lstm.get_workload(3, 5)
    x, hidden, cell = normal(1, 5), np.zeros((1, 5), "float32"), 0
    for step in range(3):
        given, recalled = (params[f"{side}_{step}_weight"].numpy().T for side in ("i2h", "h2h"))
        gates = np.split(x @ given + hidden @ recalled, 4, 1)
        admit, forget, _, emit = (1 / (1 + np.exp(-gate)) for gate in gates)
        cell = forget * cell + admit * np.tanh(gates[2])
        hidden = emit * np.tanh(cell)
    assert_close(output(module, params, x), hidden)


def test_an_unknown_depth_is_a_value_error():
    with pytest.raises(ValueError, match="must be one of"):
        testing.resnet.get_workload(num_layers=19)
