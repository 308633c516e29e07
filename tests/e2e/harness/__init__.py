"""What the end-to-end tests share: real nodes, and ways to watch them."""
