"""The course: an experiment for each lesson, and exercises that are written from a blank."""
