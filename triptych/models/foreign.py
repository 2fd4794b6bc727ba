"""Someone else's model, built by transformers: the only module that does so.

No code from a model's repository is ever run. Each function takes config.json as a table.
"""

import json
import re
import warnings
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from triptych.models.checkpoints.files import Files
from triptych.models.checkpoints.quantised import QUANTISATION_KEYS, quantisation_in
from triptych.models.checkpoints.tensors import open_tensors
from triptych.system.config_files import Table, read_table
from triptych.system.memory import require_memory
from triptych_specs.errors import InputError, first_few

if TYPE_CHECKING:
    from transformers import CacheLayerMixin, PreTrainedConfig, PreTrainedModel

# These name code to fetch: a repository's own classes, or a kernel on the hub.
_REMOTE_CODE = ("auto_map", "attn_implementation", "experts_implementation")
# For a config that names no class of transformers', the first of these that takes it.
_TASKS = ("MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM")
_DEPTHS, _MOST_LAYERS = r"(num|n)_(hidden_)?layers?|(en|de)coder_layers|depth", 2048
# Plain operations, which run in any dtype and can be recorded one by one.
_PLAIN = {"attn_implementation": "eager", "experts_implementation": "eager"}


def read_config(table: Table) -> "PreTrainedConfig":
    """The table as transformers understands it, with its defaults."""
    with attempt("read"):
        return _config_and_class(table)[0]


def build_empty(table: Table, dtype: str = "float32") -> "PreTrainedModel":
    """The model on the meta device: every shape, and no storage. It is never quantised."""
    with attempt("build"):
        import torch

        config, model_class = _config_and_class(table)
        with torch.device("meta"):
            return model_class._from_config(config, dtype=dtype).eval()


def build(table: Table, dtype: str = "float32", seed: int = 0) -> "PreTrainedModel":
    """The model with transformers' initial weights, in evaluation mode. It is never quantised."""
    with attempt("build"):
        import torch

        config, model_class = _config_and_class(table)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return model_class._from_config(config, dtype=dtype, **_PLAIN).eval()


def load(folder: Path, dtype: str = "float32") -> "PreTrainedModel":
    """The model of a checkpoint folder on this machine, in evaluation mode."""
    table = read_table(folder / "config.json")
    if quantisation_in(table):
        raise InputError(f"{folder} is quantised, and quantised weights are not supported")
    with attempt("load"):
        config, model_class = _config_and_class(table)
        model, report = model_class.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            local_files_only=True,
            trust_remote_code=False,
            output_loading_info=True,
            **_PLAIN,
        )
    if missing := sorted(report["missing_keys"]):  # transformers would make them up
        raise InputError(f"{folder} lacks {first_few(missing)}, which {model_class.__name__} needs")
    return model.eval()


def load_files(files: Files) -> "PreTrainedModel":
    """As `load`, in float32, after fetching the weights and seeing that they fit in memory."""
    config = files.require("config.json")
    table = read_table(config)
    if not quantisation_in(table):
        require_memory(4 * build_empty(table).num_parameters(), "`triptych shrink` makes it small")
        open_tensors(files, True, table.get("transformers_weights"))
    model = load(config.parent)
    for settings in (model.config, model.config.get_text_config()):
        settings.use_cache = False  # nothing is generated, and some models cannot make one unasked
    return model


def cache_layers(model: "PreTrainedModel", tokens: int) -> "list[tuple[bool, CacheLayerMixin]]":
    """Each layer of the cache, once a model without storage has read a row of so many tokens.

    With each comes whether it is cross-attention's.
    """
    with attempt("run"):
        import torch
        from transformers import Cache, DynamicCache, EncoderDecoderCache

        class WithoutValues(torch.overrides.TorchFunctionMode):
            """Models ask about values to skip work or to refuse them, which changes no shape."""

            def __torch_function__(self, function, types, args=(), kwargs=None):  # type: ignore[no-untyped-def]
                is_question = function is torch.Tensor.__bool__ and args[0].is_meta
                return False if is_question else function(*args, **kwargs or {})

        ids = torch.zeros(1, tokens, dtype=torch.long, device="meta")
        inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
        with suppress(ValueError):  # the others loop over the experts that the values choose
            model.set_experts_implementation("batched_mm")
        with torch.no_grad(), WithoutValues():
            output = model(input_ids=ids, use_cache=True, return_dict=True, **inputs)
    cache = next((x for x in output.values() if isinstance(x, Cache)), None)
    halves: list[Cache] = [cache]
    if isinstance(cache, EncoderDecoderCache):
        halves = [cache.self_attention_cache, cache.cross_attention_cache]
    if any(type(half) is not DynamicCache for half in halves):
        raise InputError("transformers keeps it in no cache of the usual kind")
    layers = ((index == 1, layer) for index, half in enumerate(halves) for layer in half.layers)
    return [x for x in layers if type(x[1]).__name__ != "DummyLayer"]


def stored_matrices(
    model: "PreTrainedModel", among: Container[str]
) -> list[tuple[str, int, int, int]]:
    """Linear maps and experts as checkpoints have them: a name, copies, outputs and inputs."""
    with attempt("name the tensors of"):
        import torch
        from transformers.core_model_loading import revert_weight_conversion
        from transformers.pytorch_utils import Conv1D

        # The first expert stands for all, which are tens of thousands.
        by_copies: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, x in model.named_parameters():
            home = model.get_submodule(name.rpartition(".")[0])
            if name in among and ".experts." in name and x.ndim == 3:
                by_copies[len(x)][name] = x[:1]
            elif name in among and isinstance(home, torch.nn.Linear | Conv1D) and x.ndim == 2:
                by_copies[1][name] = x.T if isinstance(home, Conv1D) else x
        width, result = model.config.get_text_config().hidden_size, []
        for copies, matrices in by_copies.items():
            for name, x in revert_weight_conversion(model, matrices).items():
                outputs, inputs = x.shape[-2:]
                if x.ndim == 3 and width == (inputs if "down" in name else outputs):  # input first
                    outputs, inputs = inputs, outputs
                result.append((name.removesuffix(".weight"), copies, outputs, inputs))
    return result


@contextmanager
def attempt(verb: str) -> Iterator[None]:
    """Keep transformers quiet, and turn its failures into one line: "transformers cannot VERB"."""
    try:
        from transformers.utils import logging
    except ImportError:
        raise InputError(
            f"it takes transformers to {verb} this model: pip install transformers"
        ) from None
    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    hook = logging.set_tqdm_hook(lambda bar, args, named: bar(*args, **named | {"disable": True}))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception as error:  # hundreds of models, which raise what they like
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
        raise InputError(f"transformers cannot {verb} this model: {reason}") from None
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def _config_and_class(table: Table) -> "tuple[PreTrainedConfig, type[PreTrainedModel]]":
    """A model_type that transformers lacks is read as that of the class that the table names."""
    import transformers

    table = json.loads(json.dumps(table), object_hook=_cleaned)
    model_type, named = str(table.pop("model_type", None)), _named_class(table)
    if model_type == "mistral" and "layer_types" in table:  # as AutoConfig reads it
        model_type = "ministral"
    if model_type in transformers.CONFIG_MAPPING:
        config = transformers.CONFIG_MAPPING[model_type].from_dict(table)
    elif named:
        config = named.config_class.from_dict(table)
    else:
        raise InputError(
            f"transformers {transformers.__version__} does not know model_type {model_type!r:.80}, "
            "and a model's own code is never run: try pip install --upgrade transformers"
        )
    if named and isinstance(config, named.config_class):
        return config, named
    tasks = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS]
    for classes in (*tasks, transformers.MODEL_MAPPING):
        if type(config) in classes:
            found = classes[type(config)]
            return config, found[0] if isinstance(found, tuple) else found
    raise InputError(f"transformers has no model class for model_type {model_type!r}")


def _named_class(table: Table) -> "type[PreTrainedModel] | None":
    import transformers

    found = getattr(transformers, str((table.get("architectures") or [""])[0]), None)
    is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
    return found if found and is_model and found.config_class else None


def _cleaned(table: Table) -> Table | float:
    if table.keys() == {"__float__"}:  # how transformers writes an infinity
        return float(table["__float__"])
    for key, value in table.items():  # each layer costs memory, even without storage
        if re.fullmatch(_DEPTHS, key) and isinstance(value, int) and not 0 <= value <= _MOST_LAYERS:
            raise InputError(f"{key} must be from 0 to {_MOST_LAYERS:,}, not {value:,}")
    dropped = (*_REMOTE_CODE, *QUANTISATION_KEYS)
    return {key: value for key, value in table.items() if key.lstrip("_") not in dropped}
