"""`tvm.contrib`, under the names of both TVM 0.7 and its successors."""

from tilewright.tvm.contrib import cblas, clang, download, graph_executor, utils

graph_runtime, util = graph_executor, utils

__all__ = ["cblas", "clang", "download", "graph_executor", "graph_runtime", "util", "utils"]
