"""The public functions, which `fmha` exports. Each is a thin front for `fmha._call`."""
