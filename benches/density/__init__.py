"""Measures a crowded node, pauses and CPU classes."""
