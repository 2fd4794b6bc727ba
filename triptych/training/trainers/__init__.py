"""Each framework's training step, with what a long run needs around it: state, shards, dropout."""
