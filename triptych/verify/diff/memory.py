"""Refusing a diff that would not fit in memory, as early as that can be known."""

from triptych.models.costs.needs import largest_step
from triptych.system.memory import require_memory
from triptych.verify.diff.sides import inputs_for, own_config
from triptych.verify.recording.runs import Inputs
from triptych.verify.recording.tape import COPIES, ROOM
from triptych.verify.user_models.arrays import to_numpy
from triptych.verify.user_models.subjects import Subject

_ADVICE = "use a smaller batch or shorter inputs"
# An output is held for each call, and comparing two takes several temporary copies.
_OUTPUT_COPIES = 20


def require_memory_to_start(subjects: list[Subject], given: Inputs, gradients: bool) -> None:
    """Before anything runs. Only a MODEL's shapes are known without a call."""
    needed = ROOM * len(subjects)
    for subject in subjects:
        if gradients:
            needed += 3 * sum(to_numpy(w.array).nbytes for w in subject.weights().values())
        if config := own_config(subject):
            arrays = inputs_for(subject, given).arrays()
            src, tgt = (arrays[x].shape if x in arrays else () for x in ("src", "tgt"))
            rows, src_len, tgt_len = (src or tgt or (1,))[0], (1, *src)[-1], (1, *tgt)[-1]
            if max(src_len, tgt_len) <= config.max_len:  # or the model has a better message
                needed += 4 * COPIES * largest_step(config, rows, src_len, tgt_len)
    require_memory(needed, _ADVICE)


def require_memory_for_outputs(size: int) -> None:
    """After the first call, whose outputs have `size` bytes."""
    require_memory(ROOM + _OUTPUT_COPIES * size, _ADVICE)
