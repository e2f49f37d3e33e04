"""Sizes that share a name, or that are broadcast together, are usually equal but need not be."""

import itertools
import zipfile

import numpy as np
import pytest
from models import Net, assert_same, assert_serves, floats, parsed, reference, steps

import tilewright as tw


def feeds(*shapes):
    return [{f"x{n}": floats(*shape) for n, shape in enumerate(own)} for own in shapes]


@pytest.mark.parametrize("level", [0, 3])
@pytest.mark.parametrize("names", ["nnn", "abc"])
def test_any_open_size_may_be_one(names, level, tmp_path):
    net = Net()
    x, y, z = (net.input(floats(3, 3), [f"{name} rows", name]) for name in names)
    model = net.model(net.Where(net.Less(x, y), net.Mul(y, z), x), net.Sub(z, net.normal(37)))
    shapes = [((4, 37),) * 3, ((0, 37), (1, 1), (0, 1)), ((1, 0), (4, 1), (4, 1))]
    shapes += itertools.permutations([(4, 1), (1, 37), (1, 1)])
    for module in assert_serves(model, feeds(*shapes), tmp_path, opt_level=level):
        with pytest.raises(tw.Error, match=r"'Less0' needs the sizes .* to broadcast.* = 5"):
            module.run(*feeds([(4, 37), (5, 37), (4, 37)]))


def test_a_size_that_is_at_most_one_takes_the_first_program(tmp_path):
    net = Net()
    y = net.input(floats(2, 5, 3), [2, "height", 3])
    model = net.model(net.Div(y, net.Slice(y, [-1], [2**63 - 1], [1])))
    _, loaded = assert_serves(model, feeds(*([(2, h, 3)] for h in (5, 1, 40, 0))), tmp_path)
    assert loaded._compiled.for_arrays([floats(2, 9, 3)]).program is loaded._compiled.program


def test_a_slice_to_a_large_round_number_takes_the_whole_axis(tmp_path):
    net = Net()
    x = net.input(floats(3), ["n"])
    model = net.model(net.Slice(x, [0], [10**6]))
    module, _ = assert_serves(model, feeds([(3,)], [(10**6 + 5,)]), tmp_path)
    assert module.outputs[0].shape == ("n",)


def test_one_timestep_for_a_batch_of_images(tmp_path):
    net = Net()
    x, time = net.input(floats(2, 8, 5, 5), ["b", 8, "h", "w"]), net.input(floats(2), ["steps"])
    shift = net.Unsqueeze(net.MatMul(net.Unsqueeze(time, [1]), net.normal(1, 8)), [2, 3])
    for _ in range(2):
        x = net.Add(net.Conv(x, net.normal(8, 8, 3, 3), pads=[1] * 4), shift)
    shapes = [((b, 8, 6, 7), (count,)) for b, count in ((2, 2), (2, 1), (1, 3))]
    _, loaded = assert_serves(net.model(x), feeds(*shapes), tmp_path)
    first, second = loaded._compiled.program.versions
    assert not any("stretch" in step.operators for step in first.steps)
    transposes = [sum("transpose" in s.operators for s in p.steps) for p in (first, second)]
    assert transposes[1] <= transposes[0] + 2  # the images stay channels-last


def test_products_and_expansions_broadcast(tmp_path):
    net = Net()
    x, y = (net.input(floats(2, 3, 3), ["batch", "n", "n"]) for _ in range(2))
    model = net.model(net.MatMul(x, y), net.Expand(net.ReduceMax(x, [1, 2]), net.Shape(y)))
    shapes = [(2, 3, 3), (2, 3, 3)], [(1, 2, 5), (3, 5, 4)], [(3, 2, 5), (1, 5, 1)]
    assert_serves(model, feeds(*shapes), tmp_path)


def test_sizes_from_data_broadcast(tmp_path):
    net = Net()
    x, y = (net.input(floats(6)) for _ in range(2))
    model = net.model(net.Add(*(net.Compress(z, net.Greater(z, 0.0)) for z in (x, y))))
    three, one = np.float32([1, 2, 3, 0, 0, 0]), np.float32([0, 0, 0, 0, 7, 0])
    pairs = (three, three), (three, one), (one, three), (one, 0 * one)
    assert_serves(model, [dict(zip((x, y), pair, strict=True)) for pair in pairs], tmp_path)


MERGED = """g (bool cached, float[b, n, 4] states, float[b, n] mask, float[b, n, 4] past) => (y) <
  float[4, 4] w = {1, 2, 3, 4, 0, 1, 0, 1, 2, 0, 2, 0, -1, 1, -1, 1}, int64[1] last = {2}> {
  keys = If(cached) <then_branch = a () => (p) { p = Identity(past) },
                     else_branch = b () => (q) { q = MatMul(states, w) }>
  m = Unsqueeze(mask, last)  y = Mul(keys, m)
}"""


def test_an_empty_cache_under_another_size_s_name(tmp_path):
    given = {"states": floats(2, 5, 4), "mask": floats(2, 5)}
    runs = [(False, floats(2, 0, 4)), (True, floats(2, 5, 4)), (False, floats(1, 1, 4))]
    all_feeds = [given | {"cached": np.array(cached), "past": past} for cached, past in runs]
    for module in assert_serves(parsed(MERGED), all_feeds, tmp_path):
        assert module.inputs[3].shape == module.outputs[0].shape == ("b", "n", 4)
        for feed in all_feeds:
            arrays = [feed[info.name] for info in module.inputs]
            assert module._compiled.for_arrays(arrays).program is module._compiled.program


def test_a_side_that_reads_unequal_sizes_of_one_name(tmp_path):
    model = parsed("""g (bool both, float[n] x, float[n] z) => (y) {
      y = If(both) <then_branch = a () => (p) { p = Concat<axis = 0>(x, z) },
                    else_branch = b () => (q) { q = Neg(z) }>
    }""")
    runs = itertools.product((True, False), (3, 0, 5))
    all_feeds = [{"both": np.array(both), "x": floats(n), "z": floats(3)} for both, n in runs]
    assert_serves(model, all_feeds, tmp_path)


def test_sizes_of_one_name_that_can_never_be_equal(tmp_path):
    net = Net()
    x, y = (net.input(floats(3), ["n"]) for _ in range(2))
    longer = net.Unsqueeze(net.Pad(x, [0, 1]), [0])
    model = net.model(net.Concat(longer, net.Unsqueeze(y, [0]), axis=0))
    assert_serves(model, feeds([(3,), (4,)]), tmp_path)


def test_each_input_may_be_pinned_by_itself():
    net = Net()
    model = net.model(net.Add(*(net.input(floats(2, 5), ["n", 5]) for _ in range(2))))
    (feed,) = feeds([(1, 5), (2, 5)])
    module = tw.compile(model, shapes={name: x.shape for name, x in feed.items()})
    assert_same(module.run(feed), reference(model, feed))
    assert tw.compile(model, shapes={"x0": (3, 5)}).inputs[1].shape == (3, 5)


def test_the_programs_share_their_weights(tmp_path):
    net = Net()
    x, y = (net.input(floats(2, 256), ["n", 256]) for _ in range(2))
    model = net.model(net.MatMul(net.Add(x, y), net.normal(256, 256)))
    module, loaded = assert_serves(model, feeds([(3, 256), (1, 256)]), tmp_path)
    assert len(steps(module)) == 2
    with zipfile.ZipFile(tmp_path / "model.tw") as archive:
        assert sum("weights/" in name for name in archive.namelist()) == len(
            loaded._compiled.program.weights
        )
    for program in (module._compiled.whole_program(), loaded._compiled.program):
        assert program.weights[0] is program.fallback.weights[0]
    loaded.save(tmp_path / "again.tw")
    assert (tmp_path / "again.tw").read_bytes() == (tmp_path / "model.tw").read_bytes()


def test_a_model_without_guesses_has_one_program():
    net = Net()
    x = net.input(floats(2, 3), ["n", "m"])
    assert tw.compile(net.model(net.Add(x, net.Relu(x))))._compiled.whole_program().fallback is None


def test_saving_lists_every_cure_in_the_model_s_terms(tmp_path):
    net = Net()
    x = net.input(floats(1, 2, 9), name="signal")
    y = net.Conv(x, net.input(floats(3, 2, 2), [3, 2, "taps"], name="filters"))
    y = net.Unsqueeze(y, net.input([0], name="added"))
    model = net.model(net.CumSum(y, net.input(np.int64(1), name="along")))
    for write in (
        lambda: tw.compile(model).save(tmp_path / "m"),
        lambda: tw.export(model, tmp_path),
    ):
        with pytest.raises(tw.Error) as refusal:
            write()
        for cure in ("Pin 'taps' in ['filters']", "Bind ['added']", "Bind ['along']"):
            assert cure in str(refusal.value)
    assert not list(tmp_path.iterdir())


def test_sizes_from_data_are_named_after_the_model_s_tensors():
    net = Net()
    found = net.NonZero(net.input(floats(5)))
    module = tw.compile(net.model(found, net.MatMul(net.Cast(found, to=1), net.normal(2, 2))))
    assert module.outputs[0].shape == (1, "NonZero0_0[1]")
    with pytest.raises(tw.Error, match=r"NonZero0_0\[1\] and 2"):
        module.run(net.feed)
