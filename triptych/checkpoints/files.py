"""Where a checkpoint's files are: in a folder, or on the Hugging Face hub."""

from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

from triptych.system.config_files import read_table
from triptych_specs.errors import InputError


class Files(ABC):
    name: str

    @abstractmethod
    def find(self, filename: str, download: bool = True) -> Path | None:
        """The file on this machine, or None if the checkpoint has no such file at hand."""

    def require(self, filename: str) -> Path:
        path = self.find(filename)
        if path is None:
            raise InputError(f"{self.name} has no {filename}")
        return path

    def json(self, filename: str) -> dict[str, Any] | None:
        path = self.find(filename)
        return None if path is None else read_table(path)


class Folder(Files):
    def __init__(self, path: Path) -> None:
        # A training run's folder names its last whole checkpoint.
        latest = path / "latest"
        if latest.is_file() and not (path / "config.json").exists():
            path = path / latest.read_text(encoding="utf-8", errors="replace").strip()
        self.path, self.name = path, str(path)

    def find(self, filename: str, download: bool = True) -> Path | None:
        path = self.path / filename
        return path if path.is_file() else None


class HubRepository(Files):
    def __init__(self, repository: str) -> None:
        self.name = repository
        self._revision: str | None = None
        # Every other file comes from the commit that config.json came from.
        self._revision = self.require("config.json").parent.name

    def find(self, filename: str, download: bool = True) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub import errors

        file: dict[str, Any] = {"filename": filename, "revision": self._revision}
        try:
            cached = hub.try_to_load_from_cache(self.name, **file)
            if self._revision and (cached is not None or not download):
                return Path(cached) if isinstance(cached, str) else None
            if cached is None:
                # With no network this fails at once, where a download retries for 23 seconds.
                with suppress(errors.HfHubHTTPError):
                    hub.get_hf_file_metadata(hub.hf_hub_url(self.name, **file))
            return Path(hub.hf_hub_download(self.name, **file))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            raise InputError(
                f"{self.name} is gated: ask for access, then `hf auth login`"
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise InputError(f"{self.name!r} is no preset, file, folder or hub model") from None
        except Exception as error:  # the hub's client lets its transport's errors through
            cause = error.__cause__ or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if self._revision and (status == 404 or (status is None and self._has_weights())):
                return None
            raise InputError(self._why_not(filename, status)) from None

    def _has_weights(self) -> bool:
        """Small files come before the weights. So offline, one that is not here does not exist."""
        folder = self.require("config.json").parent
        return any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))

    def _why_not(self, filename: str, status: int | None) -> str:
        reason = f"the hub does not offer it (HTTP {status})"
        reason = "the hub cannot be reached (no network, or offline)" if status is None else reason
        if self._revision is None:
            return f"{self.name!r} is no preset, file, folder or cached model, and {reason}"
        return f"{filename} of {self.name} is not in the cache, and {reason}"
