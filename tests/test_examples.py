import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def run_example(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_matmul_tutorial_is_right_at_every_step():
    output = run_example("matmul.py", "101")
    assert output.count("of peak") == 5
    assert "in parallel(" in output
