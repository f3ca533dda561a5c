"""Choose how a batch runs: what fits, and whether its rows may be parted."""
