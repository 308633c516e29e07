"""Tools for working on dsec."""
