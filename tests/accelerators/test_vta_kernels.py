"""VTA's instructions, the schedules that become them, and the simulator's guards."""

import random
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright import te, vta
from tilewright.vta import simulator
from tilewright.vta.backend import programs_of
from tilewright.vta.configuration import Configuration
from tilewright.vta.instructions import TOKENS, Instruction, Opcode, decode, encode

EXAMPLES = Path(__file__).parents[2] / "examples/accelerator"
CONVOLUTION = runpy.run_path(str(EXAMPLES / "convolution.py"))
DEFAULT, ENV, RANDOM = Configuration(), vta.get_env(), np.random.default_rng(0)
KEYS = "inp_load_nbytes wgt_load_nbytes acc_load_nbytes out_store_nbytes gemm_counter alu_counter"


@pytest.mark.parametrize(
    ("example", "counts"),
    [
        ("vector_add", [0, 0, 8192, 1024, 0, 64]),
        ("gemm", [256, 65536, 0, 256, 256, 0]),
        ("blocked_gemm", [4096, 1048576, 0, 1024, 4096, 192]),
        ("convolution", [114688, 1179648, 0, 50176, 451584, 9408]),
    ],
)
def test_the_examples_do_the_work_that_their_schedules_ask_for(example, counts):
    runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    assert list(map(simulator.stats().get, KEYS.split())) == counts


@pytest.mark.parametrize(
    ("opcode", "starts"),
    [
        (Opcode.LOAD, {"pop_prev": 3, "push_next": 6, "memory": 7, "sram": 10, "dram": 26}),
        (Opcode.STORE, {"rows": 64, "columns": 80, "stride": 96, "top": 112, "right": 124}),
        (Opcode.GEMM, {"reset": 7, "first": 8, "last": 21, "outer": 35, "inner": 49}),
        (Opcode.GEMM, {"total_outer": 64, "input_outer": 86, "weight_outer": 108}),
        (Opcode.GEMM, {"total_inner": 75, "input_inner": 97, "weight_inner": 118}),
        (
            Opcode.ALU,
            {"source_inner": 97, "operation": 108, "use_immediate": 111, "immediate": 112},
        ),
    ],
)
def test_fields_lie_where_the_hardware_has_them(opcode, starts):
    for name, start in starts.items():
        code = encode([Instruction(opcode, {name: 1})], DEFAULT)
        assert int.from_bytes(code, "little") == opcode | 1 << start and len(code) == 16


def test_an_immediate_has_a_sign_and_a_field_has_a_limit():
    (back,) = decode(encode([Instruction(Opcode.ALU, {"immediate": -(2**15)})], DEFAULT), DEFAULT)
    assert back["immediate"] == -(2**15)
    with pytest.raises(tw.Error, match="top does not fit in its 4 bits"):
        encode([Instruction(Opcode.LOAD, {"top": 16})], DEFAULT)


def cycles_of_convolution(env=ENV, **options):
    schedule, tensors = CONVOLUTION["convolution"](env, **options)
    x, w, expected = CONVOLUTION["sample"](tensors)
    simulator.clear_stats()
    with env:
        te.build(schedule, tensors, "vta")(x, w, result := np.empty_like(expected))
    np.testing.assert_array_equal(result, expected)
    return simulator.stats()["cycles"]


@pytest.mark.parametrize("seed", range(10))
def test_any_tiles_on_any_design(seed):
    draw = random.Random(seed)
    design = {"LOG_BATCH": draw.randint(0, 1), "LOG_UOP_BUFF_SIZE": draw.choice([5, 15])}
    design |= draw.choice(
        [
            {},
            {
                "LOG_BLOCK": 3,
                "LOG_INP_BUFF_SIZE": 13,
                "LOG_ACC_BUFF_SIZE": 15,
                "LOG_WGT_BUFF_SIZE": 15,
            },
        ]
    )
    tile = draw.randint(1, 4), draw.randint(1, 5)
    sizes = {
        "side": draw.randint(1, 7),
        "blocks": draw.randint(1, 5),
        "threads": draw.randint(1, 3),
    }
    assert cycles_of_convolution(vta.Environment(design), tile=tile, **sizes) > 0


def test_a_second_virtual_thread_hides_transfers():
    one, two = (cycles_of_convolution(side=8, blocks=4, tile=(2, 4), threads=n) for n in (1, 2))
    assert two < 0.85 * one


def small_program():
    schedule, tensors = CONVOLUTION["convolution"](ENV, side=4, blocks=2, tile=(1, 2))
    (program,) = programs_of(schedule, tensors)
    x, w, expected = CONVOLUTION["sample"](tensors)

    def run(change):
        change(instructions := decode(program.code, DEFAULT))
        arrays = [x.ravel(), w.ravel(), np.zeros(expected.size, np.int8)]
        simulator.run(replace(program, code=encode(instructions, DEFAULT)), arrays)
        np.testing.assert_array_equal(arrays[-1], expected.ravel())

    return decode(program.code, DEFAULT), run


def without(*tokens):
    return lambda instructions: [instructions[n].fields.pop(name) for n, name in tokens]


def test_any_push_or_pop_that_is_missing_is_detected():
    instructions, run = small_program()
    run(without())
    tokens = [(n, name) for n, each in enumerate(instructions) for name in TOKENS if each[name]]
    assert {name for _, name in tokens} == set(TOKENS)
    for token in tokens:
        with pytest.raises(tw.Error, match=r"deadlocked|lacks a token|every token"):
            run(without(token))


def test_any_whole_token_that_is_missing_is_detected_or_harmless():
    instructions, run = small_program()
    outcomes = []
    for sender, side in ((0, 1), (1, 1), (1, -1), (2, -1)):
        push, pop = ("push_next", "pop_prev") if side > 0 else ("push_prev", "pop_next")
        ends = (
            [(n, name) for n, each in enumerate(instructions) if each.queue == queue and each[name]]
            for queue, name in ((sender, push), (sender + side, pop))
        )
        for pair in zip(*ends, strict=True):
            try:
                outcomes.append(run(without(*pair)))
            except tw.Error as error:
                outcomes.append(str(error))
    detected = list(filter(None, outcomes))
    assert len(detected) > 0.9 * len(outcomes) and all("lacks a token" in x for x in detected)


@pytest.mark.parametrize(
    ("opcode", "fields", "cause"),
    [
        (Opcode.LOAD, {"dram": 2**31}, "outside its memory"),
        (Opcode.LOAD, {"sram": 2047}, "outside its memory"),
        (Opcode.STORE, {"top": 1}, "without padding"),
        (Opcode.GEMM, {"outer": 9, "total_outer": 2000}, "outside its buffer"),
        (Opcode.GEMM, {"first": 100, "last": 102}, "one destination"),
        (Opcode.ALU, {"operation": 7}, "unknown"),
    ],
)
def test_a_damaged_instruction_is_refused(opcode, fields, cause):
    def damage(instructions):
        chosen = (x for x in instructions if x.opcode is opcode and (opcode or x["memory"]))
        next(chosen).fields.update(fields)

    with pytest.raises(tw.Error, match=cause):
        small_program()[1](damage)


def chain(*formulas, shape=(6, 1, 16), dtype="int32", loaded=lambda x, i: x[i]):
    """Each formula gets its place and the tensors so far. The last one's result is stored."""
    x = te.placeholder(shape, dtype, "x")
    near = [te.compute(shape, lambda *i: loaded(x, i).astype("int32"), "near")]
    for formula in formulas:
        near.append(te.compute(shape, lambda *i, formula=formula: formula(i, *near), "step"))
    s = te.create_schedule(y := near[-1].astype("int8"))
    for tensor in near:
        s[tensor].set_scope(ENV.acc_scope)
        s[tensor].pragma(tensor.op.axis[0], ENV.dma_copy if tensor is near[0] else ENV.alu)
    s[y].pragma(y.op.axis[0], ENV.dma_copy)
    return s, [x, y]


def mirrored(i):
    return (5 - i[0], *i[1:])


CHAINS = {
    "immediates": [
        lambda i, a: 3 * a[i],
        lambda i, a, b: b[i] << 2,
        lambda i, a, b, c: c[i] - 1000,
        lambda i, a, b, c, d: d[i] >> 3,
    ],
    "an operand that is read again": [lambda i, a: a[i] + 7, lambda i, a, b: a[i] * b[i]],
    "a square": [lambda i, a: a[i] * a[i], lambda i, a, b: te.min(b[i], 99)],
    "a shift by a tensor": [
        lambda i, a: te.max(a[i], 0),
        lambda i, a, b: te.min(b[i], 3),
        lambda i, a, b, c: a[i] >> c[i],
    ],
    "other places": [lambda i, a: a[i] + a[mirrored(i)], lambda i, a, b: b[(0, *i[1:])]],
    "a constant": [lambda i, a: te.const(-5, "int32"), lambda i, a, b: b[i] + a[i]],
}


def assert_as_on_the_cpu(schedule, tensors, shape=None):
    x, y = tensors
    values = RANDOM.integers(-128, 128, shape or x.shape).astype(x.dtype)
    found, expected = (np.full(shape or y.shape, 77, y.dtype) for _ in range(2))
    te.build(schedule, tensors, "vta")(values, found)
    te.build(te.create_schedule(y), tensors)(values, expected)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("dtype", ["int8", "int32"])
def test_the_alu(name, dtype):
    assert_as_on_the_cpu(*chain(*CHAINS[name], dtype=dtype))


@pytest.mark.parametrize(
    "loaded",
    [
        lambda x, i: x[i[1], i[0], i[2]],
        lambda x, i: x[i[0], 19 - i[1], i[2]],
        lambda x, i: te.if_then_else(i[1] < 17, 0, x[i]),
        lambda x, i: te.if_then_else(i[0] + i[1] < 9, x[i], 0),
    ],
    ids=["transposed", "backwards", "a wide border", "a triangle"],
)
def test_a_transfer_that_takes_several_instructions(loaded):
    assert_as_on_the_cpu(*chain(shape=(20, 20, 16), loaded=loaded))


def test_a_load_waits_for_the_store_of_its_data():
    x = te.placeholder((4, 1, 16), "int8")
    near = x.astype("int32")
    stored = near.astype("int8")
    inputs, w = te.compute(x.shape, stored), te.compute((16, 16), lambda j, k: x[j % 4, 0, k])
    weights, k = te.compute(w.shape, w), te.reduce_axis((0, 16))
    sums = te.compute(
        x.shape,
        lambda n, b, j: te.sum(inputs[n, b, k].astype("int32") * weights[j, k].astype("int32"), k),
    )
    s = te.create_schedule(y := sums.astype("int8"))
    s.stages.sort(key=lambda stage: stage.op is not w.op)  # so that the rest is one program
    for tensor, scope in ((near, ENV.acc_scope), (inputs, ENV.inp_scope), (weights, ENV.wgt_scope)):
        s[tensor].set_scope(scope)
    for tensor in (near, stored, inputs, weights, y):
        s[tensor].pragma(tensor.op.axis[0], ENV.dma_copy)
    s[sums].set_scope(ENV.acc_scope)
    s[sums].tensorize(sums.op.axis[1], ENV.gemm)
    assert "LOAD micro_ops pop_next push_prev" in vta.lower(s, [x, y])
    assert_as_on_the_cpu(s, [x, y])


def test_the_cpu_runs_a_loop_of_open_extent():
    s, (x, y) = chain(lambda i, a: a[i] + 1, shape=(te.var(), 3, 16))
    s[y].pragmas.clear()
    s[y].pragma(y.op.axis[1], ENV.dma_copy)
    s[y].parallel(y.op.axis[0])
    for stage in s.stages[:-1]:
        stage.compute_at(s[y], y.op.axis[0])
    assert_as_on_the_cpu(s, [x, y], (5, 3, 16))


def test_a_mock_leaves_its_work_out():
    s, tensors = chain(lambda i, a: a[i] + 1)
    s.stages[0].pragmas = {s.stages[0].op.axis[0]: {ENV.mock.dma_copy: None}}
    simulator.clear_stats()
    te.build(s, tensors, "vta")(np.ones((6, 1, 16), "i4"), np.empty((6, 1, 16), "i1"))
    assert list(map(simulator.stats().get, KEYS.split())) == [0, 0, 0, 96, 0, 6]


def unmarked():
    s, tensors = chain(lambda i, a: a[i] + 1)
    s.stages[1].pragmas.clear()
    return s, tensors


@pytest.mark.parametrize(
    ("scheduled", "cause"),
    [
        (lambda: chain(shape=(2049, 1, 16)), "has 2048 entries.*near 2049"),
        (lambda: CONVOLUTION["convolution"](ENV, tile=(8, 14)), "acc_buffer has 2048 entries"),
        (lambda: chain(shape=(6, 1, 15)), "entries of 16 elements"),
        (lambda: chain(shape=(te.var(), 1, 16)), "constant extents"),
        (lambda: chain(dtype="int16"), "dma_copy"),
        (lambda: chain(loaded=lambda x, i: x[i] + 1), "takes a copy"),
        (lambda: chain(loaded=lambda x, i: x[i].astype("int8")), "takes a copy"),
        (lambda: chain(loaded=lambda x, i: te.if_then_else(i[2] > 0, x[i], 0)), "without padding"),
        (lambda: chain(lambda i, a: a[i] * 2 + 1), "a stage of its own"),
        (lambda: chain(lambda i, a: a[i] - a[mirrored(i)]), "one add, multiply"),
        (lambda: chain(lambda i, a: a[i] + 40000), "constants from -32768"),
        (unmarked, "the CPU cannot reach it"),
    ],
)
def test_refusal(scheduled, cause):
    with pytest.raises(tw.Error, match=cause):
        te.build(*scheduled(), "vta")


def test_other_targets_refuse_its_schedules():
    with pytest.raises(te.ScheduleError, match="accelerator"):
        te.build(*chain())


@pytest.mark.parametrize(
    ("design", "cause"),
    [
        ({"TARGET": "pynq"}, "'pynq' is not supported"),
        ({"LOG_INP_WIDTH": 2}, "must be 3"),
        ({"LOG_ACC_BUFF_SIZE": 20}, "cannot address"),
        ({"LOG_BLOCK": 9}, "entries"),
        ({"LOG_BLOK": 4}, "no setting"),
    ],
)
def test_a_design_that_is_refused(design, cause):
    with pytest.raises(tw.Error, match=cause):
        vta.Environment(design)


def test_a_board_is_refused_by_name():
    with pytest.raises(tw.Error, match="'ultra96' is not supported"):
        tw.Target("vta -model=ultra96")
