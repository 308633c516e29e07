"""The classes of `libdsec.sync`, each around its namesake in `libdsec`."""
