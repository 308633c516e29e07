"""The systems under test. Each has its default limits, and all but one have loopback alone."""
