"""The back end that `torch.compile(backend="tilewright")` finds. It imports torch."""
