import numpy as np
from c_programs import RUNNER, System, linux_only, x86_only
from models import Net
from narrow_cases import codes

import tilewright as tw
from tilewright.runtime import host

pytestmark = [linux_only, x86_only]


def test_an_export_for_amx_runs_only_where_the_cpu_has_it(tmp_path):
    net, system = Net(), System("llvm -mcpu=haswell -mattr=+amx-int8")
    left, right = codes(net, "uint8", 70, 130), codes(net, "int8", 130, 50)
    y = net.MatMulInteger(net.input(left), right)
    if "amx-int8" in host.features():
        system.check(tmp_path, net.model(y), [net.feed], results={y: np.int32(left) @ right})
        return
    tw.export(net.model(y), tmp_path, name="net", target=system.target)
    system.build(tmp_path, RUNNER, ["libnet.so"])
    refused = system.answer(tmp_path, [net.feed])
    assert refused.returncode == 4 and "amx-int8, which this CPU lacks" in refused.stderr
