"""GroupedMatMul against NumPy."""

import numpy as np
import pytest
from models import Net, assert_close

import tilewright as tw


@pytest.mark.parametrize("is_flipped", [False, True])
def test_each_row_takes_its_own_matrices(is_flipped):
    net = Net(29)
    rows, weights, bias = net.normal(70, 33), net.normal(5, 33, 67), net.normal(5, 67)
    groups = net.random.integers(5, size=(70, 2))
    output = net.GroupedMatMul(
        net.input(rows, ["tokens", 33]),
        weights.swapaxes(1, 2) if is_flipped else weights,
        net.input(groups, ["tokens", 2], "groups"),
        bias,
        transB=int(is_flipped),
    )
    module = tw.compile(net.model(output))
    expected = np.einsum("mk,mskn->msn", rows, weights[groups]) + bias[groups]
    assert_close(module.run(net.feed)[output], expected)
    for wrong in (-1, 5):
        with pytest.raises(tw.Error, match=r"GroupedMatMul0.*out of range"):
            module.run(net.feed | {"groups": np.full_like(groups, wrong)})
