"""A checkpoint on the Hugging Face hub.

While the hub answers, only its own "not found" makes a file absent. If it does not answer at all,
the cache is all that there is, as it is for transformers.
"""

from contextlib import suppress
from pathlib import Path
from typing import Literal

import huggingface_hub as hub
from huggingface_hub import errors

from triptych.models.checkpoints.files import Files, Folder, is_inside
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
        self._is_offline = False
        try:
            config = self._download("config.json")
        except InputError:
            if not isinstance(cached := self._cached("config.json"), Path):
                raise
            config, self._is_offline = cached, True
        if config is None:
            raise InputError(f"{name} has no config.json")
        # Every other file comes from the commit that config.json came from.
        self._snapshot = config.parents[len(self._subfolder)]
        self._revision = self._snapshot.name

    def find(self, filename: str, download: bool = True) -> Path | None:
        cached = self._cached(filename)
        if cached is None and download and not self._is_offline:
            return self._download(filename)
        return cached if isinstance(cached, Path) else None

    def names_in(self, subfolder: str) -> list[str]:
        assert self._snapshot is not None
        cached = Folder(self._snapshot.joinpath(*self._subfolder)).names_in(subfolder)
        if self._is_offline:
            return cached
        try:
            entries = hub.HfApi().list_repo_tree(
                self._repository, self._path(subfolder), recursive=True, revision=self._revision
            )
            paths = [entry.path for entry in entries if isinstance(entry, hub.RepoFile)]
        except Exception as error:
            if _is_final(error):  # there is no such folder, or this is a mirror that lists none
                return cached
            raise InputError(self._why_not(subfolder, error)) from None
        return list(filter(is_inside, (x.split("/", len(self._subfolder))[-1] for x in paths)))

    def _path(self, filename: str) -> str:
        return "/".join([*self._subfolder, filename])

    def _cached(self, filename: str) -> Path | Literal["absent"] | None:
        with suppress(ValueError, OSError):  # no valid name, or no cache
            path = self._path(filename)
            found = hub.try_to_load_from_cache(self._repository, path, revision=self._revision)
            if found is not None:
                return Path(found) if isinstance(found, str) else "absent"
        return None

    def _download(self, filename: str) -> Path | None:
        path = self._path(filename)
        try:
            _ask_for(hub.hf_hub_url(self._repository, path, revision=self._revision))
            return Path(hub.hf_hub_download(self._repository, path, revision=self._revision))
        except Exception as error:  # the hub's client lets its transport's errors through
            is_about_more = errors.RepositoryNotFoundError | errors.RevisionNotFoundError
            is_absent = _status(error) == 404 and not isinstance(error, is_about_more)
            # A mirror's bare 404 for config.json may be about the whole repository.
            if is_absent and (self._snapshot or isinstance(error, errors.RemoteEntryNotFoundError)):
                return None
            raise InputError(self._why_not(filename, error)) from None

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


def _ask_for(url: str) -> None:
    """With no network this fails at once, where a download retries for 23 seconds."""
    for attempt in range(1, _ATTEMPTS + 1):
        try:
            hub.get_hf_file_metadata(url)
            return
        except Exception as error:
            if _is_final(error) or attempt == _ATTEMPTS:
                raise


def _is_final(error: Exception) -> bool:
    status = _status(error)
    return status is not None and status < 500 and status != 429


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error, if there was an answer."""
    for each in (error, error.__cause__):
        if (response := getattr(each, "response", None)) is not None:
            return response.status_code
    return None
