"""Builds, runs, exports and reloads ResNet-18, in the spellings of both 2020 and 2025.

tilewright tvm quick_start.py [llvm | cuda | intel_graphics]
"""

import sys

import numpy as np
import tvm
from tvm import relay
from tvm.contrib import graph_executor, graph_runtime, utils
from tvm.relay import testing

name = sys.argv[1] if len(sys.argv) > 1 else "llvm"
target = "llvm" if name == "llvm" else getattr(tvm.target, name)()
dev = tvm.device(str(target), 0)

mod, params = testing.resnet.get_workload(num_layers=18, batch_size=1, image_shape=(3, 224, 224))
print(mod.astext(show_meta_data=False))
data = np.random.uniform(-1, 1, size=(1, 3, 224, 224)).astype("float32")
temp = utils.tempdir()

# One library that holds everything.
with tvm.transform.PassContext(opt_level=3):
    lib = relay.build(mod, target, params=params)
lib.export_library(temp.relpath("deploy_lib.tar"))

# Three pieces, each in a file of its own.
with relay.build_config(opt_level=3):
    graph, code, weights = relay.build_module.build(mod, target, params=params)
code.export_library(temp.relpath("deploy_code.so"))
with open(temp.relpath("deploy_graph.json"), "w") as file:
    file.write(graph)
with open(temp.relpath("deploy_param.params"), "wb") as file:
    file.write(relay.save_param_dict(weights))
print(sorted(temp.listdir()))

if not dev.exist:
    print(f"Built for {target}, but there is no {dev} to run it on.")
    sys.exit()

module = graph_executor.GraphModule(lib["default"](dev))
module.set_input("data", data)
module.run()
out = module.get_output(0, tvm.nd.empty((1, 1000))).numpy()
print(out.flatten()[0:10])

loaded = tvm.runtime.load_module(temp.relpath("deploy_lib.tar"))
module = graph_executor.GraphModule(loaded["default"](dev))
module.run(data=tvm.nd.array(data))
tvm.testing.assert_allclose(module.get_output(0).numpy(), out, atol=1e-7)

module = graph_runtime.create(graph, code, tvm.context(str(target), 0))
module.set_input("data", data)
module.set_input(**weights)
module.run()
tvm.testing.assert_allclose(module.get_output(0).asnumpy(), out, atol=1e-7)

with open(temp.relpath("deploy_graph.json")) as file:
    module = graph_runtime.create(
        file.read(), tvm.runtime.load_module(temp.relpath("deploy_code.so")), ctx=dev
    )
with open(temp.relpath("deploy_param.params"), "rb") as file:
    module.load_params(bytearray(file.read()))
module.run(data=data)
tvm.testing.assert_allclose(module.get_output(0).asnumpy(), out, atol=1e-7)
print("All four agree.")
