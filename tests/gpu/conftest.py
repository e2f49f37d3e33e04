import pytest
from cuda_on_cpu import Driver
from devices import has_real_cuda, opencl_options, require_cuda_extra, require_stand_in

from tilewright.compiler import codes


@pytest.fixture(scope="session")
def _stand_in(tmp_path_factory):
    require_cuda_extra()
    if has_real_cuda():
        yield None
        return
    require_stand_in()
    driver, compile_source = Driver(tmp_path_factory.mktemp("driver")), codes.cuda_code

    def remembering(source, *arguments):
        code = compile_source(source, *arguments)
        driver.remember(code(), source)
        return code

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(codes, "cuda_code", remembering)
        yield driver


@pytest.fixture
def cuda(_stand_in, capfd):
    """The stand-in for the driver, or None where there is a GPU to use."""
    yield _stand_in
    if _stand_in:
        faults, _stand_in.faults = _stand_in.faults, []
        assert not faults
        assert "runtime error" not in capfd.readouterr().err  # the sanitiser's words


@pytest.fixture
def stand_in(cuda):
    return cuda or pytest.skip("a real driver is loaded")


@pytest.fixture
def changed(stand_in, monkeypatch):
    """Gives the stand-in other properties, and has the device found anew."""
    from tilewright.runtime.devices import cuda  # which needs the extra

    def forget():
        cuda._device.cache_clear()
        cuda._device_names.cache_clear()

    def change(**properties):
        for name, value in properties.items():
            monkeypatch.setattr(stand_in, name, value)
        forget()

    yield change
    forget()


@pytest.fixture
def pocl():
    return opencl_options("Portable Computing Language")


@pytest.fixture
def intel():
    return opencl_options("Intel(R) OpenCL", "opencl -device=intel_graphics")


@pytest.fixture(params=["pocl", "intel", "cuda"])
def gpu(request):
    """The options that compile for each back end in turn."""
    options = request.getfixturevalue(request.param)
    return {"target": "cuda"} if request.param == "cuda" else options
