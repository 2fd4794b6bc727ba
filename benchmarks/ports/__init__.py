"""Models, each written in several frameworks and styles, for measuring `triptych.diff`.

A file defines `build(weights)`. A fault is planted by editing its source: see `faults.py`.
"""
