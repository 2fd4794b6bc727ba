"""transformers as a peer in generation, from ids to ids."""

from triptych.benchmarking.contest import Contestant, Runner, Seat
from triptych.benchmarking.generating import Generation, Rows
from triptych.models.running.batches import pad_rows


def build_transformers(task: Generation, seat: Seat) -> Runner:
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationConfig

    backend, settings, config = seat.backend("torch"), task.settings(), task.model.config
    kind = AutoModelForSeq2SeqLM if config.has_encoder else AutoModelForCausalLM
    pad_id = config.src_pad_id or 0  # prompts are of one length, and so have no padding
    model = kind.from_pretrained(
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
        return tokens[:, -task.new_tokens :].tolist()

    return Runner(call)


TRANSFORMERS = Contestant(
    "transformers", "transformers", "peer", build_transformers, ("torch", "transformers")
)
