"""ONNX's node cases on PoCL. All that pass on the CPU pass here, and most wholly on the device."""

import pytest
from node_cases import REFUSED, cases, check

from tilewright import onnx_backend
from tilewright.compiler import deferred

pytestmark = pytest.mark.filterwarnings("ignore:Compiling the model for each")

PARTS = 24


@pytest.mark.full
@pytest.mark.parametrize("part", range(PARTS))
def test_a_part_of_the_cases(part, pocl, monkeypatch, record_property):
    places, build = {}, deferred.build_program

    def watched(*arguments):
        program = build(*arguments)
        places[name] |= {step.place for step in program.steps}
        return program

    monkeypatch.setattr(deferred, "build_program", watched)
    monkeypatch.setattr(onnx_backend, "_placement", lambda _: pocl)
    failures = {}
    for name in sorted(cases().keys() - REFUSED)[part::PARTS]:
        places[name] = set()
        try:
            check(cases()[name])
        except Exception as error:
            failures[name] = error
    assert not failures
    on_device = sum("cpu" not in used for used in places.values())
    record_property("wholly on the device", f"{on_device} of {len(places)}")
    assert on_device >= 0.85 * len(places)
