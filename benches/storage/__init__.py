"""Measures how images are imported, fetched and packed."""
