"""One fault at a time, at every step of a lifecycle, each on three new processes."""
