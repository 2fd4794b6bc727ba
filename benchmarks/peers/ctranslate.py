"""CTranslate2 as a peer in generation, in float32 and in int8, from ids to ids."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.peers.converting import converted
from triptych.benchmarking.contest import Contestant, Runner, Seat
from triptych.benchmarking.generating import Generation


def build(precision: str, task: Generation, seat: Seat) -> Runner:
    """For int8, it quantises the float32 weights as it loads them."""
    converter = "ctranslate2.converters.transformers", "--quantization", "float32", "--force"
    folder = converted(task.model.location, seat, *converter)
    options = {"device": seat.device, "compute_type": precision, "intra_threads": seat.threads}
    return (_translate if task.model.config.has_encoder else _continue)(task, folder, options)


def _translate(task: Generation, folder: Path, options: dict[str, Any]) -> Runner:
    import ctranslate2

    pieces = json.loads((folder / "shared_vocabulary.json").read_bytes())
    ids = {piece: index for index, piece in enumerate(pieces)}
    first = task.settings().forced_bos_token_id
    call = partial(
        ctranslate2.Translator(str(folder), **options).translate_batch,
        [[pieces[token] for token in row] for row in task.inputs],
        target_prefix=None if first is None else [[pieces[first]]] * len(task.inputs),
        beam_size=task.num_beams,
        min_decoding_length=task.new_tokens,
        max_decoding_length=task.new_tokens,
    )
    return Runner(call, lambda results: [[ids[x] for x in one.hypotheses[0]] for one in results])


def _continue(task: Generation, folder: Path, options: dict[str, Any]) -> Runner:
    import ctranslate2

    pieces = json.loads((folder / "vocabulary.json").read_bytes())
    call = partial(
        ctranslate2.Generator(str(folder), **options).generate_batch,
        [[pieces[token] for token in row] for row in task.inputs],
        beam_size=task.num_beams,
        min_length=task.new_tokens,
        max_length=task.new_tokens,
        end_token=list(task.settings().eos_token_ids),
        include_prompt_in_result=False,  # which also has it read the prompt in one pass
    )
    return Runner(call, lambda results: [one.sequences_ids[0] for one in results])


CTRANSLATE2 = [
    Contestant(
        f"ctranslate2-{precision}",
        label,
        "peer",
        partial(build, precision),
        ("ctranslate2",),
        reduced_precision=precision != "float32",
    )
    for precision, label in {"int8": "CTranslate2, int8", "float32": "CTranslate2"}.items()
]
