"""What either side of a diff may be."""

import os
from pathlib import Path

from triptych.models import foreign
from triptych.models.checkpoints.families import FAMILIES, family_of
from triptych.models.checkpoints.files import Files
from triptych.models.load import LoadedModel, load_source
from triptych.models.running.backends import get_backend
from triptych.models.sources import ModelName, Source, find, resolve, source_in
from triptych.verify.diff.captures import Capture, is_capture, read_capture
from triptych.verify.diff.dumps import read_dump
from triptych.verify.user_models.subjects import Subject, hold
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError
from triptych_specs.presets import PRESETS

NAMES = ("the original", "the port")

Side = Subject | Capture


def side_of(given: object, framework: str | None, name: str) -> tuple[Side, str]:
    """The side, and a note if transformers runs it."""
    if isinstance(given, Capture):
        return given, ""
    if path := stored_at(given):
        return read_capture(path) if is_capture(path) else read_dump(path), ""
    subject, reason = subject_of(given, framework)
    return subject, reason and f"{name.capitalize()} is run by transformers, {reason}."


def stored_at(side: object) -> Path | None:
    """Any file but a config holds a capture or dumped tensors, and so does a folder of arrays."""
    if not isinstance(side, str | os.PathLike) or side in PRESETS:
        return None
    path = Path(side).expanduser()
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an over-long name)
        return path if any(path.rglob("*.npy")) and not (path / "config.json").exists() else None
    is_file = os.path.isfile(path) and path.suffix not in (".json", ".toml")  # noqa: PTH113
    return path if is_file or path.suffix in (".safetensors", ".npz", ".npy") else None


def subject_of(side: object, framework: str | None) -> tuple[Subject, str]:
    """A MODEL is run by our implementation in that framework, or by transformers for a reason."""
    if isinstance(side, str | os.PathLike | TransformerConfig):
        found, reason = source_or_files(side, by_transformers=framework == "transformers")
        if not isinstance(found, Source):
            return hold(foreign.load_files(found)), reason
        backend = get_backend(
            {"jax": "flax", "mlx": "torch"}.get(framework or "", framework or "torch")
        )
        side = load_source(found, backend, optimize=False)
    if isinstance(side, LoadedModel):
        side = side.model
    is_numpy = type(side).__module__.startswith("impl_numpy")
    return hold(side, "numpy" if is_numpy else framework), ""


def source_or_files(model: ModelName, by_transformers: bool = False) -> tuple[Source | Files, str]:
    """A published checkpoint that we cannot run is left to transformers, with the reason."""
    if isinstance(model, TransformerConfig):
        return resolve(model), ""
    found = find(model)
    if isinstance(found, Files) and "model_type" in (table := found.json("config.json") or {}):
        if by_transformers:
            return found, "as was asked"
        try:
            family_of(table).config  # noqa: B018 (which refuses a setting that we lack)
        except InputError as refusal:
            unknown = f"{table['model_type']!r} is no family of ours"
            return found, f"because {refusal if str(table['model_type']) in FAMILIES else unknown}"
    if by_transformers:
        raise InputError(f"{model} is no checkpoint that transformers can run")
    return source_in(os.fspath(model), found, {}, need_weights=True), ""
