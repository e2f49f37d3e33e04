import json
from pathlib import Path

import pytest
from models import Net, assert_same, reference, steps
from tuning_cases import small_network

import tilewright as tw
from tilewright.records.entries import (
    Failure,
    Hardware,
    TaskEntry,
    Timing,
    Trial,
    Verdict,
    digest,
    to_json,
)
from tilewright.records.file import Records, logging_to, read_records

# Written by the first release that tuned. It must never change.
FORMAT_1 = Path(__file__).parent / "format_1.jsonl"
CLEAN = FORMAT_1.read_bytes().replace(b"\r\n", b"\n")
OPTIONS = {"target": "llvm -mcpu=x86-64 -mtriple=x86_64-linux-gnu", "threads": 1}


def read(tmp_path, content):
    (tmp_path / "records").write_bytes(content)
    return read_records(tmp_path / "records").entries


def test_format_1_opens_whole_and_still_applies(capfd):
    entries = read_records(FORMAT_1).entries
    assert json.loads(json.dumps(list(map(to_json, entries)))) == list(
        map(json.loads, CLEAN.splitlines())
    )
    assert {type(entry) for entry in entries} == {TaskEntry, Trial, Verdict}
    assert {type(e.outcome) for e in entries if isinstance(e, Trial)} == {Timing, Failure}
    module = tw.compile(small_network()[1], records=FORMAT_1, **OPTIONS)
    assert "matched 3 of 3 tunable kernels, and changed 2" in capfd.readouterr().err
    for config in filter(None, entries[-1].choices.values()):
        knobs = [f"{name}={value}" for name, value in config.knobs]
        assert any(all(knob in step.template for knob in knobs) for step in steps(module))


def convolution_with_another_epilogue(outputs=50):
    net = Net()
    x = net.input(net.normal(1, 35, 13, 11))
    y = net.Conv(x, net.normal(outputs, 35, 3, 3, scale=0.1), pads=[1] * 4)
    return net.model(net.Sigmoid(y))


def test_a_record_follows_its_layer_into_another_kernel(capfd):
    module = tw.compile(convolution_with_another_epilogue(), records=FORMAT_1, **OPTIONS)
    assert "matched 1 of 1 tunable kernels, and changed 1" in capfd.readouterr().err
    assert any("block_tiles=15" in step.template for step in steps(module))


@pytest.mark.parametrize(("outputs", "opt_level"), [(48, 3), (50, 2)])
def test_a_record_serves_no_other_layer(outputs, opt_level, capfd):
    model = convolution_with_another_epilogue(outputs)
    tw.compile(model, records=FORMAT_1, opt_level=opt_level, **OPTIONS)
    assert "matched 0 of 1" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "is_edited"),
    [("relu", "unknown", False), ("groups", "parts", False), ("[3, 1]", "[1, 9]", True)],
)
def test_a_task_that_cannot_be_rebuilt_is_passed_over(old, new, is_edited, tmp_path, capfd):
    task = read_records(FORMAT_1).entries[0]
    workload = json.loads(json.dumps(task.workload).replace(old, new))
    key = task.task if is_edited else digest(workload)
    text = CLEAN.decode().replace(old, new).replace(task.task, key)
    (tmp_path / "records").write_text(text)
    tw.compile(convolution_with_another_epilogue(), records=tmp_path / "records", **OPTIONS)
    assert "matched 0 of 1" in capfd.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(b"\n", b"\r\n"),
        b"\n \n" + CLEAN.replace(b"\n", b"\n\n\t\n"),
        b"\xef\xbb\xbf" + CLEAN,
        CLEAN.rstrip(),
        CLEAN + CLEAN[:5],
        CLEAN + CLEAN[:90],
    ],
    ids=["crlf", "blank", "bom", "unended", "just begun", "cut off"],
)
def test_harmless_forms_are_read_and_appended_to(tmp_path, content):
    expected = read(tmp_path, CLEAN)
    assert read(tmp_path, content) == expected
    with logging_to(tmp_path / "records") as log:
        log.append(expected[-1])
    assert read_records(tmp_path / "records").entries == [*expected, expected[-1]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (CLEAN[:90], "not one JSON object"),
        (b"\xff\xfe", "not one JSON object"),
        (b"[" * 100_000, "not one JSON object"),
        (b"[1]", "no format version"),
        (b'{"version": 1, "kind": "other"}', "not a task, a trial or a verdict"),
        (b'{"version": 1, "kind": "verdict", "hardware": {}, "choices": {}}', "its hardware lacks"),
        (CLEAN.splitlines()[-2].replace(b'"seconds": ', b'"seconds": -'), "two positive times"),
        (b'{"version": 2}', "version 2.*Upgrade"),
    ],
    ids=range(8),
)
def test_a_damaged_line_is_named(tmp_path, line, message):
    with pytest.raises(tw.Error, match=f"Line 2 of .*{message}"):
        read(tmp_path, b"\n" + line + b"\n" + CLEAN)


def test_a_config_that_is_no_candidate_is_not_applied(tmp_path, capfd):
    (net, model), records = small_network(), tmp_path / "records"
    verdict = json.loads(CLEAN.splitlines()[-1])
    for config in filter(None, verdict["choices"].values()):
        config["knobs"] = dict.fromkeys(config["knobs"], 0)
    records.write_text(json.dumps(verdict))
    module = tw.compile(model, records=records, target="llvm -mcpu=generic", threads=1)
    assert "and changed 0" in capfd.readouterr().err
    assert_same(module.run(net.feed), reference(model, net.feed))


def test_records_of_a_thread_for_each_cpu_serve_a_thread_for_each_core(monkeypatch):
    monkeypatch.setattr("tilewright.records.entries._cpus_and_cores", lambda: (16, 8))
    on = {threads: Hardware("znver3", "AVX2", threads) for threads in (4, 8, 16)}
    verdicts = [Verdict(on[8], {"a": "own"}), Verdict(on[16], {"a": "former", "b": "former"})]
    records = Records("records", verdicts)
    assert records.choices(on[8]) == {"a": "own", "b": "former"}
    assert records.choices(on[16]) == {"a": "former", "b": "former"}
    assert records.choices(on[4]) == {}
