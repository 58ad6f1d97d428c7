"""Device code. Importing any module of this package imports Triton."""
