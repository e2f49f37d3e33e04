"""Takes a graph to a program: kernels, their weights, and the entry points that call them."""
