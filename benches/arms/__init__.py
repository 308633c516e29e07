"""The systems under test. Each has its default limits, and loopback as its only network."""
