"""The cases of `make bench`. Each returns its results by name."""
