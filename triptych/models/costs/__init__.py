"""FLOPs and memory in closed form."""
