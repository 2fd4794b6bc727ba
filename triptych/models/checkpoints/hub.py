"""A checkpoint on the Hugging Face hub. Only the hub's own "not found" makes a file absent."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors

from triptych.models.checkpoints.files import Files
from triptych_specs.errors import InputError

_ATTEMPTS = 3
_NETWORK_ERRORS = (ConnectionError, TimeoutError)


class HubRepository(Files):
    """Named as `owner/model`, with an optional `/subfolder` and then an optional `@revision`."""

    def __init__(self, name: str) -> None:
        path, _, revision = name.partition("@")
        parts = path.split("/")
        self.name, self._revision = name, revision or None
        self._repository, self._subfolder = "/".join(parts[:2]), parts[2:]
        self._snapshot: Path | None = None
        # Every other file comes from the commit that config.json came from.
        self._snapshot = self.require("config.json").parents[len(self._subfolder)]
        self._revision = self._snapshot.name

    def find(self, filename: str, download: bool = True) -> Path | None:
        path = "/".join([*self._subfolder, filename])
        file: dict[str, Any] = {"filename": path, "revision": self._revision}
        try:
            cached = hub.try_to_load_from_cache(self._repository, **file)
            if self._snapshot and (cached is not None or not download):
                return Path(cached) if isinstance(cached, str) else None
            if not isinstance(cached, str):
                self._ask_for(file)
            return Path(hub.hf_hub_download(self._repository, **file))
        except Exception as error:  # the hub's client lets its transport's errors through
            if self._is_absent(path, error):
                return None
            raise InputError(self._why_not(filename, error)) from None

    def _ask_for(self, file: dict[str, Any]) -> None:
        """With no network this fails at once, where a download retries for 23 seconds."""
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                hub.get_hf_file_metadata(hub.hf_hub_url(self._repository, **file))
                return
            except Exception as error:
                is_final = (_status(error) or 500) < 500 and _status(error) != 429
                if is_final or attempt == _ATTEMPTS:
                    raise

    def _is_absent(self, path: str, error: Exception) -> bool:
        """Whether the hub says that this commit has no such file, or has said so before."""
        if self._snapshot is None:
            return isinstance(error, errors.RemoteEntryNotFoundError)
        note = self._snapshot.parents[1] / ".triptych_absent" / self._snapshot.name / path
        is_about_more = errors.RepositoryNotFoundError | errors.RevisionNotFoundError
        if _status(error) == 404 and not isinstance(error, is_about_more):
            with suppress(OSError):
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()
            return True
        with suppress(errors.CachedRepoTreeNotFoundError):  # `hf download` keeps a listing
            listing = hub.get_cached_repo_tree(self._repository, revision=self._revision)
            return path not in {entry.path for entry in listing}
        return note.exists()

    def _why_not(self, filename: str, error: Exception) -> str:
        status = _status(error)
        unknown = f"{self.name!r} is no preset, file, folder or hub model"
        if isinstance(error, errors.GatedRepoError):
            return f"{self._repository} is gated: ask for access, then `hf auth login`"
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self._repository} has no revision {self._revision!r}"
        if isinstance(error, errors.RepositoryNotFoundError):
            if hub.get_token():
                return f"{unknown}, or it is private and your token does not reach it"
            return f"{unknown}, or it is private and needs `hf auth login`"
        if isinstance(error, ValueError):
            return unknown
        if status == 401:
            return f"the hub rejects your token for {self.name}: renew HF_TOKEN or `hf auth login`"
        if isinstance(error, OSError) and error.errno and not isinstance(error, _NETWORK_ERRORS):
            return (
                f"cannot write {filename} to the hub's cache, {hub.constants.HF_HUB_CACHE}: "
                f"{error.strerror} (HF_HUB_CACHE names another folder)"
            )
        reason = f"the hub does not offer it (HTTP {status})"
        reason = "the hub cannot be reached (no network, or offline)" if status is None else reason
        if self._snapshot is None:
            return f"{self.name!r} is no preset, file, folder or cached model, and {reason}"
        return f"cannot tell whether {self.name} has {filename}: it is not cached, and {reason}"


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error, if there was an answer."""
    for each in (error, error.__cause__):
        if (response := getattr(each, "response", None)) is not None:
            return response.status_code
    return None
