"""prune: what takes the disk, what of it is still needed, and removing the rest."""
