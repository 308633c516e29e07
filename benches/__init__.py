"""dsec beside Docker, runc and bubblewrap: `arms` are what is measured, and `figures` how."""
