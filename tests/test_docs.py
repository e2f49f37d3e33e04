import re
import runpy
from pathlib import Path

import numpy as np
from models import reference
from quantised_models import float_network

from tilewright.frontends.relay.converters import CONVERTERS

ROOT = Path(__file__).parent.parent


def test_the_tutorial_runs_as_printed(capsys):
    page = (ROOT / "docs/te.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert "for k in range(1024):" in capsys.readouterr().out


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
    (exact,) = reference(original.rename("model.onnx"), feed).values()
    page, names = (ROOT / "docs/precision.md").read_text(encoding="utf-8"), {"feeds": [feed]}
    for recipe in re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:3]:
        exec(recipe, names)
        (actual,) = names.pop("outputs").values()
        assert 1e-4 < np.linalg.norm(actual - exact) / np.linalg.norm(exact) < 0.2
