"""The passes that take scheduled loops to the program that each thread of a GPU runs."""
