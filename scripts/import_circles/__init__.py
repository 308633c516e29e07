"""Finds import circles that cross a folder, in Rust crates and in Python packages.

A file points at the files that define what it uses. A re-export is followed to the definition, and
is not itself a use. A circle is allowed only if all its files are in one folder.

Only written paths are seen: a method call does not point at the file that has the method.
"""
