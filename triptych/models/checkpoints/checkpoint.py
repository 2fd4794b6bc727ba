"""A checkpoint of any family: its config, weights, tokenizer and generation settings."""

from dataclasses import replace
from functools import cached_property

from triptych.models.checkpoints.families import family_of
from triptych.models.checkpoints.family import unsupported
from triptych.models.checkpoints.files import Files
from triptych.models.checkpoints.native import Native
from triptych.models.checkpoints.origin import Origin, companion_files
from triptych.models.checkpoints.quantised import quantisation_in
from triptych.models.checkpoints.stored_weights import StoredWeights
from triptych.models.checkpoints.tensors import open_tensors
from triptych.models.checkpoints.tokenizer import find_tokenizer
from triptych.models.generation.settings import GenerationSettings
from triptych.models.text.tokenization import Tokenizer
from triptych.system.config_files import read_table
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, first_few


class Checkpoint:
    def __init__(self, files: Files, need_weights: bool) -> None:
        self._files = files
        self._table = read_table(files.require("config.json"))
        self.family = family_of(self._table)
        if need_weights:  # before the weights, so that cached weights are never without these
            files.find("generation_config.json")
            companion_files(files, self._table)
        named = self._table.get("transformers_weights")
        # A quantised model's config still describes it, but its tensors are not its weights.
        quantised = quantisation_in(self._table)
        if quantised and need_weights:
            raise unsupported("quantization_config", quantised)
        # What is at hand needs no request.
        self._tensors = None if quantised else open_tensors(files, False, named)
        if need_weights and self._tensors is None:
            self._tensors = open_tensors(files, True, named)
        self.config = self.family.refine(self._tensors) if self._tensors else self.family.config
        if self.has_weights:
            self._refuse_left_over_layers()

    @property
    def has_weights(self) -> bool:
        return self._tensors is not None

    def weights(self, config: TransformerConfig, dtype: str = "float32") -> StoredWeights:
        """The weights for the checkpoint's config, or for one with overrides."""
        assert self._tensors is not None
        return StoredWeights(self._tensors, self.family, config, dtype)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return find_tokenizer(self._files, self.family.table)

    @cached_property
    def generation_settings(self) -> GenerationSettings:
        return self.family.generation_settings(self._files)

    @cached_property
    def origin(self) -> Origin | None:
        if isinstance(self.family, Native):
            return Origin.read(self._files)
        # A task head is carried too, for a model that is loaded without it.
        body = self.config.replace(task_head="states") if self.config.num_labels else self.config
        origin = self.weights(body).origin(self._table)
        return replace(origin, companions=companion_files(self._files, self._table))

    def start_token(self) -> int | None:
        """From config.json if it is there, which works even if the other settings do not."""
        start = self.family.table.get("decoder_start_token_id")
        return self.generation_settings.decoder_start_token_id if start is None else start

    @property
    def is_float64(self) -> bool:
        if self._tensors is None:
            return False
        name = f"{self.config.stacks[0]}.layers.0.feed_forward_norm.weight"
        sample = self.family.find(name, self._tensors)
        return sample is not None and self._tensors.read(sample).dtype == "float64"

    def _refuse_left_over_layers(self) -> None:
        """Without them, this would be another model than the one that was saved."""
        unused = self.weights(self.config).unused()
        left_over = [tensor.name for tensor in unused if tensor.kind == "layer"]
        if left_over:
            raise InputError(f"config.json has no place for the stored {first_few(left_over)}")
