"""Where a config.json says that its weights are quantised."""

from triptych.system.config_files import Table
from triptych_specs.errors import InputError

# MLX's key, transformers', and the one that compressed-tensors first had.
QUANTISATION_KEYS = ("quantization", "quantization_config", "compression_config")


def quantisation_in(table: Table) -> Table:
    """Its settings, or those of its text model. Empty if it is not quantised."""
    for key in (*QUANTISATION_KEYS, "text_config"):
        if not (found := table.get(key)):
            continue
        if not isinstance(found, dict):
            raise InputError(f"{key} must hold keys and values, not {found!r:.80}")
        if key == "text_config":
            return quantisation_in(found)
        return {"quant_method": "mlx"} | found if key == "quantization" else found
    return {}
