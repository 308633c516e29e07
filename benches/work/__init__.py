"""Everyday work inside a sandbox, beside Docker and gVisor."""
