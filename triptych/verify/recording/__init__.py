"""Recording the result of every operation that a model performs, in each framework."""
