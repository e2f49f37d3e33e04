import re
import runpy
from pathlib import Path

from models import Net, assert_close
from quantised_models import assert_loses_what_onnx_runtime_loses, float_network

import tilewright as tw
from tilewright.frontends.relay.converters import CONVERTERS

ROOT = Path(__file__).parent.parent


def test_the_tutorial_runs_as_printed(capsys):
    page = (ROOT / "docs/te.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert "for k in range(1024):" in capsys.readouterr().out


def python_in(name):
    page = (ROOT / "docs" / name).read_text(encoding="utf-8")
    return "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))


def test_the_low_level_kernels_run_as_printed(tmp_path):
    (script := tmp_path / "page.py").write_text(python_in("te-low-level.md"), encoding="utf-8")
    runpy.run_path(str(script))  # a hybrid script needs a file


def test_the_custom_operators_run_as_printed(custom_operator):
    exec(python_in("custom-operators.md"), {})
    net = Net()
    shrunk = net.Shrink(net.input(x := net.normal(3, 21)), amount=0.25, domain="example")
    found = tw.compile(net.model(y := net.RowSum(shrunk, domain="example"))).run(net.feed)
    assert_close(found[y], (x - x.clip(-0.25, 0.25)).sum(1))


def test_the_dumps_of_the_walk_through_are_real(tilewright):
    exec(python_in("architecture.md"), {})
    levels, target = (
        ("graph", "te", "loops", "ll", "asm"),
        "llvm -mcpu=haswell -mtriple=x86_64-linux-gnu",
    )
    tilewright(
        "compile",
        "dense.onnx",
        "-o",
        "dense.tw",
        "--dump-code",
        ",".join(levels),
        "--target",
        target,
    )
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    shown = re.findall(r"```(?:text|llvm|asm)\n(.*?)```", page, re.DOTALL)
    for level, excerpt in zip(levels, shown, strict=True):
        dump = " ".join(Path(f"dense.tw.{level}").read_text(encoding="utf-8").split())
        for part in excerpt.split("...\n"):
            assert " ".join(part.split()) in dump


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8")):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_the_operator_table_is_current():
    script = runpy.run_path(str(ROOT / "docs/operator_table.py"))
    assert script["page"]() == script["PAGE"].read_text(encoding="utf-8")


def test_the_template_is_tuned_as_printed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/tuning.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[-1], {"__name__": "__main__"})
    assert "for the template matmul" in capsys.readouterr().err


def test_every_relay_operator_is_listed():
    page = (ROOT / "docs/relay.md").read_text(encoding="utf-8")
    for name in CONVERTERS:
        word = name.rpartition(".")[2]
        assert f"`{re.sub('[123]d', 'Nd', word) if name.startswith('nn.') else word}`" in page


def test_the_quantising_recipes_run_as_printed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    original, feed = float_network(tmp_path)
    original = original.rename("model.onnx")
    page, names = (ROOT / "docs/precision.md").read_text(encoding="utf-8"), {"feeds": [feed]}
    recipes = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:3]
    for recipe, path in zip(recipes, ["static.onnx", "dynamic.onnx", "weights.onnx"], strict=True):
        exec(recipe, names)
        if "quantiser" in names:  # which writes no file of its own
            names["quantiser"].model.save_model_to_file(path)
        assert_loses_what_onnx_runtime_loses(names.pop("outputs"), path, original, feed)
