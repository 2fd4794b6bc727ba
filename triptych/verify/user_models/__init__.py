"""Taking hold of somebody else's model: finding it, listing its weights, and calling it safely."""
