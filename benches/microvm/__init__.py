"""MicroVMs on our own monitor."""
