"""One package for each backend. None imports another, or the dispatcher."""
