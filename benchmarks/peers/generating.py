"""The peers for generating with a Hugging Face encoder-decoder, from ids to ids."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path

from triptych.benchmarking.contest import Contestant, Runner, Seat
from triptych.benchmarking.generating import Generation, Rows
from triptych.running.batches import pad_rows


def build_transformers(task: Generation, seat: Seat) -> Runner:
    import torch
    from transformers import AutoModelForSeq2SeqLM, GenerationConfig

    backend, settings, pad_id = seat.backend("torch"), task.settings(), task.model.config.src_pad_id
    model = AutoModelForSeq2SeqLM.from_pretrained(
        task.model.location, dtype=torch.float32, attn_implementation="sdpa"
    ).to(seat.device)
    # Replaced, not overridden: the checkpoint's own rules would fill in whatever is left unset.
    model.generation_config = GenerationConfig(
        num_beams=settings.num_beams,
        min_new_tokens=settings.min_new_tokens,
        max_new_tokens=settings.max_new_tokens,
        renormalize_logits=settings.renormalize_logits,
        eos_token_id=list(settings.eos_token_ids),
        forced_bos_token_id=settings.forced_bos_token_id,
        decoder_start_token_id=settings.decoder_start_token_id,
        pad_token_id=pad_id,
    )

    @torch.inference_mode()
    def call() -> Rows:
        ids, padding = pad_rows(task.inputs, pad_id)
        tokens = model.generate(backend.array(ids), attention_mask=backend.array(~padding).long())
        return tokens[:, 1:].tolist()

    return Runner(call)


def build_ctranslate2(task: Generation, seat: Seat) -> Runner:
    import ctranslate2

    folder, settings = _converted(task.model.location, seat.scratch), task.settings()
    translator = ctranslate2.Translator(
        str(folder), seat.device, compute_type="float32", intra_threads=seat.threads
    )
    pieces = json.loads((folder / "shared_vocabulary.json").read_text(encoding="utf-8"))
    ids = {piece: index for index, piece in enumerate(pieces)}
    sources = [[pieces[token] for token in row] for row in task.inputs]
    first = settings.forced_bos_token_id
    call = partial(
        translator.translate_batch,
        sources,
        target_prefix=None if first is None else [[pieces[first]]] * len(sources),
        beam_size=settings.num_beams,
        min_decoding_length=task.new_tokens,
        max_decoding_length=task.new_tokens,
    )
    return Runner(call, lambda results: [[ids[x] for x in one.hypotheses[0]] for one in results])


def _converted(model: str, scratch: Path) -> Path:
    """Converted once per run, by a process whose memory is not the contestant's."""
    folder = scratch / f"ctranslate2-{model.replace('/', '-')}"
    if not folder.exists():
        converter = [sys.executable, "-m", "ctranslate2.converters.transformers"]
        command = [*converter, "--model", model, "--output_dir", str(folder)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"cannot convert: {done.stderr.strip().splitlines()[-1:]}")
    return folder


TRANSFORMERS = Contestant(
    "transformers", "transformers", "peer", build_transformers, ("torch", "transformers")
)
CTRANSLATE2 = Contestant("ctranslate2", "CTranslate2", "peer", build_ctranslate2, ("ctranslate2",))
