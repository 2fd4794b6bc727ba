"""The peers as contestants. Each module imports its library only inside a contestant's process."""
