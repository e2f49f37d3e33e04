"""What is asked of NVIDIA's driver. The stand-in checks each call's arguments as it goes."""

import ctypes
import gc

import numpy as np
import pytest
from models import Net, assert_close, reference

import tilewright as tw
from tilewright.runtime.devices import cuda as cuda_devices
from tilewright.runtime.devices import dlpack


class OnDevice:
    """A NumPy array that says that it is on a GPU."""

    def __init__(self, array, number=0):
        self.array, self.number = array, number

    def __dlpack_device__(self):
        return 2, self.number

    def __dlpack__(self, stream, max_version):
        capsule = self.array.__dlpack__(max_version=max_version)
        pointer = dlpack._capsule_pointer(capsule, b"dltensor_versioned")
        tensor = ctypes.cast(pointer, ctypes.POINTER(dlpack._VersionedTensor))[0].tensor
        tensor.device_type, tensor.device_number = self.__dlpack_device__()
        return capsule


@pytest.fixture
def net():
    net = Net()
    net.result = net.Softmax(net.MatMul(net.input(net.normal(5, 8)), net.normal(8, 12)))
    net.proto = net.model(net.result)
    net.expected = reference(net.proto, net.feed)[net.result]
    return net


@pytest.fixture
def changed(stand_in, monkeypatch):
    """Gives the stand-in other properties, and has the device found anew."""

    def forget():
        cuda_devices._device.cache_clear()
        cuda_devices._device_names.cache_clear()

    def change(**properties):
        for name, value in properties.items():
            monkeypatch.setattr(stand_in, name, value)
        forget()

    yield change
    forget()


def calls_in(stand_in, action):
    gc.collect()
    stand_in.calls.clear()
    action()
    return [name for name in stand_in.calls if name != "cuStreamSynchronize"]


def test_an_inference_replays_one_graph(stand_in, net):
    module = tw.compile(net.proto, target="cuda")
    first = calls_in(stand_in, lambda: module.run(net.feed))
    graph = [name for name in first if name.startswith("cuGraph")]
    assert graph == [
        "cuGraphCreate",
        *["cuGraphAddKernelNode"] * 2,
        "cuGraphInstantiateWithFlags",
        "cuGraphDestroy",
        "cuGraphLaunch",
    ]
    later = calls_in(stand_in, lambda: module.run(net.feed))
    assert later == ["cuMemcpyHtoDAsync", "cuGraphLaunch", "cuMemcpyDtoHAsync"]


def test_a_dropped_module_frees_what_it_held(stand_in, net):
    gc.collect()
    before = set(stand_in.memories)
    tw.compile(net.proto, target="cuda").run(net.feed)
    gc.collect()
    assert set(stand_in.memories) == before


def test_dlpack_tensors_are_not_copied(stand_in, net):
    module = tw.compile(net.proto, target="cuda")
    feed = {"x0": OnDevice(stand_in.device_array(net.feed["x0"]))}
    out = {net.result: OnDevice(stand_in.device_array(np.zeros((5, 12), np.float32)))}
    assert module.run(feed, out=out)[net.result] is out[net.result]
    assert_close(out[net.result].array, net.expected)
    assert calls_in(stand_in, lambda: module.run(feed, out=out)) == ["cuGraphLaunch"]


def test_torch_tensors_stay_on_a_real_cuda_device(net):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    result = torch.zeros(5, 12, device="cuda")
    feed = {"x0": torch.from_numpy(net.feed["x0"]).cuda()}
    tw.compile(net.proto, target="cuda").run(feed, out={net.result: result})
    assert_close(result.cpu().numpy(), net.expected)


@pytest.mark.parametrize(
    ("target", "tensor", "cause"),
    [
        ("llvm", OnDevice, "not compiled for 'cuda'"),
        ("cuda", lambda x: OnDevice(x, 1), "on GPU 1"),
        ("cuda", lambda x: OnDevice(x[::-1]), "contiguous"),
        ("cuda", lambda x: OnDevice(x.view(np.int32)), "must be float32"),
    ],
)
def test_unsuitable_tensors(stand_in, net, target, tensor, cause):
    with pytest.raises(tw.Error, match=cause):
        tw.compile(net.proto, target=target).run(
            {"x0": tensor(stand_in.device_array(net.feed["x0"]))}
        )


@pytest.mark.parametrize(("architecture", "form"), [(86, "cubin"), (90, "ptx")])
def test_a_newer_card(stand_in, changed, net, architecture, form, tmp_path):
    tw.compile(net.proto, target="cuda -arch=sm_80").save(tmp_path / "model.tw")
    changed(architecture=architecture)
    assert_close(tw.load(tmp_path / "model.tw").run(net.feed)[net.result], net.expected)
    assert stand_in.loaded[-1] == form


@pytest.mark.parametrize(
    ("properties", "target", "cure"),
    [
        ({"architecture": 75}, "cuda -arch=sm_80", "'cuda -arch=sm_75'"),
        ({"architecture": 61}, "cuda", "sm_61.*use the target 'opencl'"),
        ({"version": 12_040}, "cuda", "CUDA 12.4.*release 580"),
        ({"free_bytes": 100}, "cuda", "does not have free. Use smaller sizes"),
    ],
)
def test_a_device_that_falls_short(changed, net, properties, target, cure):
    changed(**properties)
    with pytest.raises(tw.Error, match=cure):
        tw.compile(net.proto, target=target).run(net.feed)
