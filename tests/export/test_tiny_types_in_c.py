import numpy as np
from c_programs import NATIVE, linux_only
from models import Net
from tiny_types import element, every_code


@linux_only
def test_an_element_takes_a_byte(tmp_path):
    net, codes, dtype = Net(25), every_code("int4")[:15], "float8_e4m3fn"
    y = net.Cast(net.input(codes, ("n",)), to=element(dtype))
    results = {y: codes.astype(np.float32).astype(dtype)}
    NATIVE.check(tmp_path, net.model(y), [net.feed], results=results)
