"""What is asked of NVIDIA's driver. The stand-in checks each call's arguments as it goes."""

import ctypes
import gc

import numpy as np
import pytest
from cuda_on_cpu import KERNEL_MILLISECONDS
from models import Net, assert_close, reference, steps

import tilewright as tw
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


class Unversioned(OnDevice):
    """Like JAX, it gives the older kind of capsule whatever is asked for."""

    def __dlpack__(self, stream, max_version=None):
        capsule = self.array.__dlpack__()
        tensor = dlpack._Tensor.from_address(dlpack._capsule_pointer(capsule, b"dltensor"))
        tensor.device_type, tensor.device_number = self.__dlpack_device__()
        return capsule


class Older(Unversioned):
    def __dlpack__(self, stream):
        return super().__dlpack__(stream)


class Future(OnDevice):
    def __dlpack__(self, stream, max_version):
        capsule = super().__dlpack__(stream, max_version)
        ctypes.c_uint32.from_address(
            dlpack._capsule_pointer(capsule, b"dltensor_versioned")
        ).value = 2
        return capsule


@pytest.fixture
def net():
    net = Net()
    net.result = net.Softmax(net.MatMul(net.input(net.normal(5, 8)), net.normal(8, 12)))
    net.proto = net.model(net.result)
    net.expected = reference(net.proto, net.feed)[net.result]
    return net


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


def test_a_profile_holds_only_the_work_of_the_device(stand_in):
    net = Net()
    product = net.MatMul(net.input(net.normal(16, 2048)), net.normal(2048, 16, scale=0.02))
    module = net.check(net.Softmax(product), target="cuda")
    assert "splits=1)" not in steps(module)[0].template
    times = module._compiled.profile(list(net.feed.values()))
    kernels = [step.seconds * 1000 / KERNEL_MILLISECONDS for step in times]
    assert kernels == pytest.approx([2, 1])
    gc.collect()
    assert not any(kind == "event" for kind, _ in stand_in.objects)


@pytest.mark.parametrize("tensor", [OnDevice, Unversioned, Older])
def test_dlpack_tensors_are_not_copied(stand_in, net, tensor):
    module = tw.compile(net.proto, target="cuda")
    feed = {"x0": tensor(stand_in.device_array(net.feed["x0"]))}
    out = {net.result: tensor(stand_in.device_array(np.zeros((5, 12), np.float32)))}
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
        ("cuda", lambda x: Older(x[::-1]), "contiguous"),
        ("cuda", Future, "unknown version 2"),
        ("cuda", lambda x: OnDevice(x.view(np.int32)), "must be float32"),
    ],
)
def test_unsuitable_tensors(stand_in, net, target, tensor, cause):
    with pytest.raises(tw.Error, match=cause):
        tw.compile(net.proto, target=target).run(
            {"x0": tensor(stand_in.device_array(net.feed["x0"]))}
        )


@pytest.mark.parametrize(
    ("architecture", "version", "form"),
    [(86, 13_000, "cubin"), (87, 13_990, "ptx"), (90, 13_990, "ptx"), (90, 13_000, "ptx")],
)
def test_a_newer_card(stand_in, changed, net, architecture, version, form, tmp_path):
    tw.compile(net.proto, target="cuda -arch=sm_80").save(tmp_path / "model.tw")
    changed(architecture=architecture, version=version)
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
