"""Each of ONNX's node cases passes, or is refused and listed in refusals.txt."""

import re

import pytest
from node_cases import DRAWN, MISTAKEN, REFUSED, cases, check

import tilewright as tw

pytestmark = pytest.mark.filterwarnings("ignore:Compiling the model for each")


@pytest.mark.parametrize("name", cases())
def test_with_run_time_inputs(name):
    if name in REFUSED:
        # Once it passes, take it off the list.
        with pytest.raises(tw.Error, match=re.escape(REFUSED[name])):
            check(cases()[name])
    else:
        check(cases()[name])


@pytest.mark.parametrize("name", [name for name in cases() if name not in REFUSED])
def test_with_constant_inputs(name):
    check(cases()[name], as_constants=True)


def test_the_list_of_refusals_only_shrinks():
    assert REFUSED.keys() <= cases().keys()
    assert len(REFUSED) <= 53


def test_fifteen_cases_are_disputed():
    assert MISTAKEN.keys() <= cases().keys() - REFUSED.keys()
    assert len(MISTAKEN) == 15


def test_the_rest_pass():
    assert len(cases().keys() - REFUSED.keys() - MISTAKEN.keys() - DRAWN.keys()) >= 2150
