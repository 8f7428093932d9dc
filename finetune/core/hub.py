"""Downloads of models and data sets from the Hugging Face Hub, and the client's errors."""

import logging
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from finetune.core import hub_data_files
from finetune.core.errors import UserError
from finetune.core.threads import run_in_background
from finetune.core.tokenizer_files import TOKENIZER_FILES

# Matched by name, because the client's HTTP library is httpx or httpx2, depending on its version.
_TRANSPORT_ERROR_NAMES = {"NetworkError", "TimeoutException", "ProxyError", "RemoteProtocolError"}
_DOWNLOAD_THREAD_COUNT = 8
# The client lists a repo without a timeout. A repo with many files needs many requests, so the
# timeout is short only if there is a cached snapshot to fall back on.
_LISTING_TIMEOUT_SECONDS = 120
_CACHED_LISTING_TIMEOUT_SECONDS = 10
_MODEL_CONFIG_FILES = ("config.json", "params.json", "adapter_config.json")
_MODEL_METADATA_PATTERNS = (
    "*config.json",
    "params.json",
    "*.safetensors.index.json",
    "adapter_model.safetensors",
    *TOKENIZER_FILES,
)


def is_hub_id(name: str) -> bool:
    """Return whether `name` has the form `owner/repo` and is not an existing local path."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).exists()


def format_error(error: BaseException) -> str:
    """Format `error` on one line, without URL queries, because a signed URL is a credential."""
    first_line = re.sub(r"\?\S+", "", str(error).strip().partition("\n")[0])
    text = textwrap.shorten(first_line, 300, placeholder=" ...", break_on_hyphens=False)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def get_http_status(error: BaseException) -> int | None:
    """Return the status of the HTTP response that caused `error`, or None if there was none."""
    for cause in _iterate_causes(error):
        response = getattr(cause, "response", None)
        if status := getattr(response, "status_code", None):
            return status
    return None


def is_outage(error: BaseException) -> bool:
    """Return whether the network or the server failed, so that a retry may succeed."""
    if status := get_http_status(error):
        return status in (408, 429) or status >= 500
    for cause in _iterate_causes(error):
        class_names = {error_class.__name__ for error_class in type(cause).__mro__}
        if isinstance(cause, ConnectionError | TimeoutError):
            return True
        if class_names & _TRANSPORT_ERROR_NAMES:
            return True
    return False


def _is_remote_failure(error: BaseException) -> bool:
    """Return whether the network or the Hub caused `error`, as opposed to this machine."""
    return is_outage(error) or get_http_status(error) is not None


def describe_failure(error: Exception) -> str:
    """Describe whether the network, the request or this machine failed, with the remedy."""
    detail = format_error(error)
    if is_outage(error):
        return f"the Hub is unreachable ({detail}). Check the network."
    if get_http_status(error):
        return (
            f"the Hub rejected the request ({detail}). Check the name; for a private or gated "
            "repo, run `hf auth login` or set HF_TOKEN."
        )
    return f"the Hub client failed on this machine ({detail})."


@contextmanager
def _translate_client_errors(repo_id: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The client does not wrap the errors of its HTTP library.
        raise UserError(f"{repo_id} is not a local path, and {describe_failure(error)}") from None


def download_files(
    repo_id: str, names: list[str], commit: str | None, **options: Any
) -> list[Path]:
    """Download the files `names` concurrently, and return their paths in the same order.

    `options` are passed to `hf_hub_download`. A file that is cached at `commit` needs no request.
    """
    from huggingface_hub import hf_hub_download

    def download_file(name: str) -> Path:
        return Path(hf_hub_download(repo_id, name, revision=commit, **options))

    # This pool has daemon threads. `snapshot_download` makes the same calls on an executor, which
    # blocks Ctrl-C and interpreter exit until the running downloads have finished.
    with ThreadPool(_DOWNLOAD_THREAD_COUNT) as pool:
        return pool.map(download_file, names, chunksize=1)


@dataclass(frozen=True)
class _Snapshot:
    """One commit of a repo: its directory in the client's cache, and its files' relative paths."""

    directory: Path
    names: list[str]

    @property
    def commit(self) -> str:
        return self.directory.name


def _filter_empty_selection_warning(record: logging.LogRecord) -> bool:
    return "allow_patterns=[]" not in record.getMessage()


def _resolve_snapshot_directory(
    repo_id: str, repo_type: str, revision: str | None, local_files_only: bool
) -> Path:
    """Return the cache directory of the commit that `revision` refers to. Downloads no file.

    The client caches the commit and its file listing for offline use.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class HiddenProgressBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **(options | {"disable": True}))

    logging.getLogger(snapshot_download.__module__).addFilter(_filter_empty_selection_warning)
    directory = snapshot_download(
        repo_id,
        repo_type=repo_type,
        revision=revision,
        allow_patterns=[],
        local_files_only=local_files_only,
        tqdm_class=HiddenProgressBar,
    )
    return Path(directory)


def _read_cached_listing(repo_id: str, repo_type: str, commit: str) -> list[str] | None:
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        files = get_cached_repo_tree(repo_id, repo_type=repo_type, revision=commit)
    except CachedRepoTreeNotFoundError:
        return None
    return [file.path for file in files]


def _find_cached_snapshot(repo_id: str, repo_type: str, revision: str | None) -> _Snapshot | None:
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        directory = _resolve_snapshot_directory(repo_id, repo_type, revision, local_files_only=True)
    except LocalEntryNotFoundError:
        return None
    names = _read_cached_listing(repo_id, repo_type, directory.name)
    if names is None:  # The cache was filled by single-file downloads, which store no listing.
        paths = [path for path in directory.rglob("*") if path.is_file()]
        names = [path.relative_to(directory).as_posix() for path in paths]
    return _Snapshot(directory, names)


def _fetch_snapshot(repo_id: str, repo_type: str, revision: str | None) -> _Snapshot:
    from huggingface_hub import HfApi

    directory = _resolve_snapshot_directory(repo_id, repo_type, revision, local_files_only=False)
    names = _read_cached_listing(repo_id, repo_type, directory.name)
    if names is None:  # The client does not cache every listing, for example in a read-only cache.
        info: Any = HfApi().repo_info(repo_id, repo_type=repo_type, revision=directory.name)
        names = [file.rfilename for file in info.siblings or ()]
    return _Snapshot(directory, names)


def _open_snapshot(repo_id: str, repo_type: str, revision: str | None) -> _Snapshot:
    """Resolve `revision` and list its files, from the cache if the Hub does not provide them."""
    cached = _find_cached_snapshot(repo_id, repo_type, revision)
    timeout = _CACHED_LISTING_TIMEOUT_SECONDS if cached else _LISTING_TIMEOUT_SECONDS
    future = run_in_background(lambda: _fetch_snapshot(repo_id, repo_type, revision))
    try:
        return future.result(timeout)
    except Exception as error:
        if cached and _is_remote_failure(error):
            return cached
        raise


def _select_metadata_files(names: list[str]) -> list[str]:
    """Select the metadata of one layout: Hugging Face's if it has weights, else Mistral's."""
    has_hf_weights = any(fnmatch(name, "model*.safetensors") for name in names)
    if "config.json" in names and has_hf_weights:
        names = [name for name in names if name != "params.json"]
    elif "params.json" in names:
        names = [name for name in names if name != "config.json"]
    return [
        name
        for name in names
        if "/" not in name and any(fnmatch(name, pattern) for pattern in _MODEL_METADATA_PATTERNS)
    ]


def fetch_model_metadata(repo_id: str, commit: str | None) -> Path:
    """Download a model's files except its base weights. With `commit=None`, use the main branch.

    Returns the snapshot directory, whose name is the commit hash.
    """
    with _translate_client_errors(repo_id):
        snapshot = _open_snapshot(repo_id, "model", commit)
        was_cached = any((snapshot.directory / name).is_file() for name in _MODEL_CONFIG_FILES)
        try:
            download_files(repo_id, _select_metadata_files(snapshot.names), snapshot.commit)
        except Exception as error:
            # Another program may have cached a usable subset of the files, such as one layout.
            if not (was_cached and _is_remote_failure(error)):
                raise
    return snapshot.directory


def fetch_weights(repo_id: str, files: list[Path]) -> None:
    """Download those of `files` that are missing from a `fetch_model_metadata` directory."""
    missing_names = [file.name for file in files if not file.is_file()]
    if missing_names:
        with _translate_client_errors(repo_id):
            download_files(repo_id, missing_names, commit=files[0].parent.name)


def fetch_dataset_files(
    repo_id: str,
    subset: str | None,
    revision: str | None,
    split: str,
    is_data_file: Callable[[Path], bool],
) -> list[Path]:
    """Download the files of one split of a data set, and return their paths, sorted by name.

    `is_data_file` receives a path relative to the repo, and returns whether it can be read.
    """
    with _translate_client_errors(repo_id):
        snapshot = _open_snapshot(repo_id, "dataset", revision)

        def download(names: list[str]) -> list[Path]:
            return download_files(repo_id, names, snapshot.commit, repo_type="dataset")

        card_names = [name for name in hub_data_files.CARD_FILES if name in snapshot.names]
        configs = hub_data_files.read_card_configs(repo_id, download(card_names))
        data_names = [name for name in snapshot.names if is_data_file(Path(name))]
        return download(
            hub_data_files.select_split_files(repo_id, data_names, configs, subset, split)
        )
