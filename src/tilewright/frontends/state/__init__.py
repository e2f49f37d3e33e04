"""Models with state: which inputs it is, how each is kept, and the graph that keeps it so."""
