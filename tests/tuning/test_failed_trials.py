"""Real crashes, hangs and wrong answers, injected through a template's knob."""

import ctypes
import os
import re

import llvmlite.binding as llvm
import pytest
from tuning_cases import lines, scaled

import tilewright as tw
from tilewright import te
from tilewright.compiler import native

# An instruction that the baseline CPU lacks, which LLVM cannot select.
UNSELECTABLE = """
declare <2 x i64> @llvm.x86.aesni.aesimc(<2 x i64>)
define <2 x i64> @f(<2 x i64> %x) {
  %y = call <2 x i64> @llvm.x86.aesni.aesimc(<2 x i64> %x)
  ret <2 x i64> %y
}
"""
SABOTAGE = {
    "segfault when run": "store volatile i64 1, ptr inttoptr (i64 8 to ptr)",
    "hang when run": "br label %spin\nspin:\n  fence seq_cst\n  br label %spin\nnever:",
}


def sabotage(instructions):
    """The next kernel that this process compiles ends with these."""
    translate = native.translate_kernel

    def once(*arguments):
        native.translate_kernel = translate
        return translate(*arguments).replace("ret void", f"{instructions}\n  ret void", 1)

    native.translate_kernel = once


@pytest.fixture(autouse=True)
def disarmed_afterwards(monkeypatch):
    """The tuner also calls a template in this process, which then never compiles it."""
    monkeypatch.setattr(native, "translate_kernel", native.translate_kernel)


def faulty(faults):
    def template(knob):
        fault = knob("fault", faults)
        schedule, (x, y) = scaled(1000, 3 if fault == "wrong" else 2)
        if fault == "segfault when built":
            ctypes.memmove(8, b"x", 1)
        elif fault == "abort":
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
            machine = llvm.Target.from_triple("x86_64-linux-gnu").create_target_machine()
            machine.emit_object(llvm.parse_assembly(UNSELECTABLE))
        elif fault == "illegal":
            schedule[y].split(y.op.axis[0], 0)
        elif fault in SABOTAGE:
            sabotage(SABOTAGE[fault])
        elif fault.startswith("raise"):
            raise KeyError(f"{fault} at <the> end")
        while fault == "hang when built":
            pass
        return schedule, [x, y]

    return template


SEGFAULT, ABORT = ("access violation", "abort") if os.name == "nt" else ("SIGSEGV", "SIGABRT")
EXPECTED = {
    "segfault when run": ("crash", SEGFAULT),
    "abort": ("crash", f"(?s){ABORT}.*LLVM ERROR: Cannot select"),
    "hang when run": ("timeout", "did not end within"),
    "hang when built": ("timeout", "did not end within 4 s"),
    "wrong": ("wrong answer", r"1000 of 1000 elements differ .* at \[0\]"),
    "illegal": ("invalid config", "0 is not a positive integer"),
    "raise": ("compile error", "(?s)KeyError: 'raise at <the> end'.*Traceback"),
}
if os.name != "nt":  # where ctypes turns it into an exception
    EXPECTED["segfault when built"] = ("crash", SEGFAULT)


def test_each_failure_is_named_and_the_search_goes_on(tmp_path, capfd):
    records, template = tmp_path / "records", faulty(["none", *EXPECTED, "last"])
    page = tmp_path / "page.html"
    tuning = tw.tune(template, records=records, tuner="gridsearch", timeout=4, report=page)
    trials = {trial["config"]["knobs"]["fault"]: trial for trial in lines(records, "trial")}
    shown = capfd.readouterr().err
    for fault, (kind, pattern) in EXPECTED.items():
        failure = trials[fault]["failure"]
        assert failure["kind"] == kind and re.search(pattern, failure["message"]), fault
        assert f"replay='{trials[fault]['name']}'" in shown
    assert trials["last"]["timing"]["seconds"] > 0
    assert tuning.failures == len(EXPECTED)
    assert "at &lt;the&gt; end" in page.read_text(encoding="utf-8")

    command = re.search(f"tw.tune.*{trials['segfault when run']['name']}.*", shown)[0]
    with pytest.raises(tw.Error, match=f"(?s)segfault when run.*crash.*{SEGFAULT}"):
        eval(command, {"tw": tw, "template": template})
    assert tw.tune(template, records=records, replay=trials["last"]["name"]).failures == 0


def test_a_failing_default_stops_the_run_at_once(tmp_path):
    with pytest.raises(tw.Error, match=f"(?s)default config .* fails too.*{SEGFAULT}.*doctor"):
        tw.tune(faulty(["segfault when run", "other"]), records=tmp_path / "records")
    assert len(lines(tmp_path / "records", "trial")) == 1


def test_first_trials_that_fail_alike_stop_the_run(tmp_path):
    template = faulty(["none", *(f"raise {number}" for number in range(100))])
    with pytest.raises(tw.Error, match=r"(?s)first 8 trials all failed alike.*KeyError"):
        tw.tune(template, records=tmp_path / "records", tuner="random")
    assert len(lines(tmp_path / "records", "trial")) == 9


def test_an_element_that_is_never_written_is_a_wrong_answer(tmp_path):
    def template(knob):
        schedule, (x, y) = scaled(64, 0)
        if knob("skips", [False, True]):
            translate = native.translate_kernel

            def without_stores(*arguments):
                native.translate_kernel = translate
                return re.sub(r"(?m)^\s*store .*float.*$", "", translate(*arguments))

            native.translate_kernel = without_stores
        return schedule, [x, y]

    tw.tune(template, records=tmp_path / "records")
    assert lines(tmp_path / "records", "trial")[-1]["failure"]["kind"] == "wrong answer"
    assert list(lines(tmp_path / "records", "verdict")[0]["choices"].values()) == [None]
    assert "y[i]" in te.lower(*te.tuned(template, tmp_path / "records"))
