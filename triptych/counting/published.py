"""A checkpoint's bytes: from the headers of its files if they are at hand, else from its config."""

import math
import re
from collections import Counter
from contextlib import suppress

from triptych.counting.foreign_parts import Foreign
from triptych.counting.quantisation import format_name, quantised_bytes
from triptych.counting.subject import Published, StoredTensors, Subject
from triptych.models.checkpoints.files import Files
from triptych.models.checkpoints.quantised import quantisation_in
from triptych.models.checkpoints.stored_weights import UnusedTensor
from triptych.models.checkpoints.tensors import TensorFile, open_tensors
from triptych.models.costs.formulas import BYTES_PER_NUMBER
from triptych.models.sources import Source
from triptych_specs.errors import InputError

_PREDICTION_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
_SCALES = (
    r"[._](scales?(_inv|_2)?|biases|qzeros|zero_point|g_idx|weight_shape|absmax|quant_\w+)($|\.)"
)


def read_published(
    subject: Subject, theirs: Foreign, files: Files | None, ours: Source | None
) -> None:
    table = (subject.table.get("text_config") or {}) | {k: x for k, x in subject.table.items() if x}
    dtype = str(table.get("dtype") or table.get("torch_dtype"))
    settings = quantisation_in(subject.table)
    subject.dtype = dtype if dtype in BYTES_PER_NUMBER else "bfloat16" if settings else "float32"
    tensors = files and open_tensors(files, False, table.get("transformers_weights"))
    name, number = format_name(settings) if settings else dtype, BYTES_PER_NUMBER[subject.dtype]
    implied = None
    with suppress(InputError) if tensors else subject.trying("the bytes as published"):
        if settings:
            implied = quantised_bytes(
                theirs, {"expert_dtype": table.get("expert_dtype")} | settings, number
            )
        elif dtype in BYTES_PER_NUMBER:
            implied = Counter(unquantised=subject.parts.total() * number)
        elif "model_type" in table:
            raise InputError("config.json names no dtype")
    if tensors:
        if ours and ours.checkpoint and ours.has_weights:
            kinds = {x.name: x.kind for x in ours.checkpoint.weights(ours.config).unused()}
        else:
            kinds = _kinds_beside(theirs, tensors)
        _read_headers(subject, tensors, kinds, name if settings else None, implied)
        return
    if implied:
        subject.published = Published(name, "config", implied.total(), dict(implied))
    if implied and dtype != subject.dtype:
        subject.notes.append("config.json names no dtype, so what is not quantised has 16 bits.")
    if any(map(table.get, _PREDICTION_LAYERS)):
        subject.notes.append("No figure has the extra prediction layers that config.json names.")


def _read_headers(
    subject: Subject,
    tensors: TensorFile,
    kinds: dict[str, str],
    format: str | None,
    implied: Counter[str] | None,
) -> None:
    sizes = {name: math.prod(shape) for name, shape in tensors.shapes.items()}
    held: Counter[str] = Counter()
    by_dtype: Counter[str] = Counter()
    for name, dtype in tensors.dtypes.items():
        bits = int(digits[0]) if (digits := re.search(r"\d+", dtype)) else 8
        kind = "quantised" if format and (bits <= 8 or "float" not in dtype) else "unquantised"
        kind = "scales" if format and re.search(_SCALES, name) else kind
        held[kinds.get(name, kind)] += sizes[name] * bits // 8
        by_dtype[dtype] += sizes[name]
    format_or_dtype = format or max(by_dtype, key=by_dtype.__getitem__, default="no dtype")
    subject.published = Published(format_or_dtype, "headers", held.total(), dict(held))
    if format:
        own = held.total() - sum(held[kind] for kind in set(kinds.values()))
        if implied and own != implied.total():
            subject.notes.append(
                f"Its own tensors take {own:,} bytes, and config.json implies {implied.total():,}."
            )
        return
    subject.dtype = format_or_dtype if format_or_dtype in BYTES_PER_NUMBER else subject.dtype
    unused = [UnusedTensor(name, sizes[name], kind) for name, kind in sorted(kinds.items())]
    used = sum(sizes.values()) - sum(x.size for x in unused)
    subject.stored = StoredTensors(sum(sizes.values()), used, unused)
    if not subject.config and (more := used - subject.parts.total()):
        subject.notes.append(
            f"The files differ from the model by {more:+,} numbers that no tensor's name explains."
        )


def _kinds_beside(theirs: Foreign, tensors: TensorFile) -> dict[str, str]:
    """The stored tensors that are no parameters of transformers' model, as far as names tell."""
    model = theirs.model
    parameters = dict(model.named_parameters(remove_duplicate=False))
    buffers = {name.rpartition(".")[2] for name, _ in model.named_buffers()} - {"weight", "bias"}
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None) or math.inf
    kinds, first_names = {}, dict[int, str]()
    for name in tensors.shapes:
        layer = re.match(r"(model\.|language_model\.|backbone\.)*layers\.(\d+)\.", name)
        if name in parameters:
            if first_names.setdefault(id(parameters[name]), name) != name:
                kinds[name] = "tied copy"
        elif re.search(r"(^|\.)mtp", name) or (layer and int(layer[2]) >= depth):
            kinds[name] = "extra prediction layers"
        elif name.rpartition(".")[2] in buffers:
            kinds[name] = "buffer"
    return kinds
