"""Each operator once, as a tensor expression. Its shape and type follow from its formula."""
