"""Exercises: `folder` writes the stubs, and `marking` has `examiner` try them on the `cases`."""
