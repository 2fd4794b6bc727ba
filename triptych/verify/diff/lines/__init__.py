"""Finding the line where two recordings part: the first value that no twin confirms."""
