"""Text generation: from a decoder's files to a compiled stream, and from a prompt to text."""
