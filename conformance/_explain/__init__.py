"""`mxcheck explain`: numbers as people type them, and what quantizing does to them."""
