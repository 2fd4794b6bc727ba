"""`check_cache`: a model's cached steps, held against its own full pass."""
