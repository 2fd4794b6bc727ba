"""Why somebody else's Transformer differs from the reference. See docs/check.md.

`isolation` makes probes that show one part of a model. `altered` runs the reference with some of
its parts replaced by `faults`, and `search` chooses those until the two agree. `behaviour` finds
what needs no reference, `diagnosis` runs it all, and `modules` makes a port of a model as it is.
"""

from triptych.verify.check.functions import assert_matches, check
from triptych.verify.check.modules import check_module

__all__ = ["assert_matches", "check", "check_module"]
