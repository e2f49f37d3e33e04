"""Schedule templates. Each is a frozen set of knobs, with a rule that picks good defaults."""
