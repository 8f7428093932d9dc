"""A run's branch on the Hub, which mirrors its run directory."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from finetune.core import hub
from finetune.core.config.sections import HubArgs
from finetune.core.errors import UserError
from finetune.core.manifest import TRAINER_STATE_FILE
from finetune.core.run_directory import MANIFEST_FILE, RunDirectory, parse_checkpoint_step
from model.formats.json_file import Json

# The paths within a branch.
BRANCH_LAYOUT = RunDirectory(Path())
_OWNER_FILE = "run.json"
_DEFAULT_BRANCH = "main"
_REQUEST_TIMEOUT_SECONDS = 120
# The Hub's responses to a commit whose parent is no longer the head of the branch.
_CONFLICT_STATUSES = (409, 412)


@dataclass(frozen=True)
class BranchListing:
    """The head of a branch. `commit` is None if the branch does not exist."""

    commit: str | None = None
    files: list[str] = field(default_factory=list)
    # The id of the run that owns the branch, or None if the branch is available.
    owner: str | None = None
    # A new branch is a copy of main, and so may hold these files of another run.
    inherited_files: list[str] = field(default_factory=list)

    @property
    def steps(self) -> list[int]:
        """The steps of the branch's checkpoints, in ascending order."""
        pattern = f"/checkpoints/*/{MANIFEST_FILE}"
        checkpoints = [Path(name).parent for name in self.files if Path("/", name).match(pattern)]
        return sorted(step for step in map(parse_checkpoint_step, checkpoints) if step is not None)


class HubBranch:
    """The branch `name` of `args.repo_id`. Neither has to exist yet."""

    def __init__(self, args: HubArgs, name: str) -> None:
        from huggingface_hub import utils

        utils.disable_progress_bars()
        self.name = name
        self.repo_id = str(args.repo_id)
        self._is_private = args.private

    @property
    def api(self) -> Any:
        """An `HfApi` whose session has a timeout."""
        from huggingface_hub import HfApi, get_session

        # The client has no default timeout, and replaces its session after a refused connection.
        get_session().timeout = _REQUEST_TIMEOUT_SECONDS
        return HfApi()

    def fetch_listing(self) -> BranchListing:
        """Create the repo if it does not exist, and list the branch."""
        self._create_repo()
        main_info = self.api.model_info(self.repo_id)
        if self._is_private and main_info.private is False:
            raise UserError(
                f"hub.repo_id: {self.repo_id} is public. Make it private, or set "
                "hub.private=false to publish the checkpoints."
            )
        try:
            info = self.api.model_info(self.repo_id, revision=self.name)
        except Exception as error:
            if hub.get_http_status(error) == 404:
                return BranchListing()
            raise
        files = [file.rfilename for file in info.siblings or ()]
        owner = None
        if _OWNER_FILE in files:
            record = json.loads(self.read_file(_OWNER_FILE, info.sha))
            owner = record["run_id"]
            if record["branch"] == self.name:
                return BranchListing(info.sha, files, owner)
        elif any(name.startswith("checkpoints/") for name in files):
            owner = "another program"
        # Only an unchanged copy of main may be cleared. Any other copy may be a user's backup.
        if owner and self.name != _DEFAULT_BRANCH and info.sha == main_info.sha:
            inherited_files = [
                name for name in files if "/" in name or BRANCH_LAYOUT.is_metadata_file(name)
            ]
            return BranchListing(info.sha, inherited_files=inherited_files)
        return BranchListing(info.sha, files, owner)

    def _create_repo(self) -> None:
        from huggingface_hub.errors import HFValidationError

        try:
            url = self.api.create_repo(self.repo_id, private=self._is_private, exist_ok=True)
        except Exception as error:
            is_rejected = hub.get_http_status(error) in (400, 401, 403)
            if is_rejected or isinstance(error, HFValidationError):
                raise UserError(
                    f"hub.repo_id: cannot write to {self.repo_id} ({hub.format_error(error)}). "
                    "Check the name, and run `hf auth login` or set HF_TOKEN to a token with "
                    "write access."
                ) from None
            raise
        self.repo_id = url.repo_id

    def read_file(self, name: str, commit: str | None) -> bytes:
        """Return the content of the file `name` at `commit`."""
        return hub.download_files(self.repo_id, [name], commit)[0].read_bytes()

    def read_config(self, listing: BranchListing) -> Json | None:
        """Return the flattened config of the newest checkpoint that has a readable one."""
        for step in reversed(listing.steps):
            name = (BRANCH_LAYOUT.get_checkpoint_path(step) / TRAINER_STATE_FILE).as_posix()
            if name in listing.files:
                content = self.read_file(name, listing.commit)
                with suppress(ValueError, KeyError):
                    return json.loads(content)["config"]
        return None

    def commit_files(self, files: dict[str, Path | bytes], message: str) -> None:
        """Add or replace `files`, whose keys are paths within the branch, in one commit."""
        from huggingface_hub import CommitOperationAdd

        operations = [CommitOperationAdd(name, content) for name, content in files.items()]
        self.api.create_commit(self.repo_id, operations, commit_message=message, revision=self.name)

    def try_claim(self, run_id: str) -> bool:
        """Create the branch and record `run_id` as its owner. Returns False if another run won.

        The commit names its parent, so only one of several concurrent claims succeeds.
        """
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        self.api.create_branch(self.repo_id, branch=self.name, exist_ok=True)
        listing = self.fetch_listing()
        if listing.owner is not None:
            return False
        record = json.dumps({"run_id": run_id, "branch": self.name}).encode()
        deletions = [CommitOperationDelete(name) for name in listing.inherited_files]
        try:
            self.api.create_commit(
                self.repo_id,
                [*deletions, CommitOperationAdd(_OWNER_FILE, record)],
                commit_message="Start",
                revision=self.name,
                parent_commit=listing.commit,
            )
        except Exception as error:
            if hub.get_http_status(error) in _CONFLICT_STATUSES:
                return False
            raise
        return True


def iterate_branches(
    args: HubArgs, run_dir: RunDirectory
) -> Iterator[tuple[HubBranch, BranchListing]]:
    """Yield the branches NAME, NAME.2 and so on, up to and including the first available one."""
    name = args.revision or re.sub(r"[^\w-]+", "-", run_dir.path.name).strip("-")
    for index in count(1):
        branch = HubBranch(args, name if index == 1 else f"{name}.{index}")
        listing = branch.fetch_listing()
        yield branch, listing
        if listing.owner is None:
            return


def find_branch(
    args: HubArgs, run_dir: RunDirectory, run_id: str
) -> tuple[HubBranch, BranchListing]:
    """Return the branch that `run_id` owns, or else the first available one."""
    candidates = list(iterate_branches(args, run_dir))
    if len(candidates) > 1:
        # Release 0.1.0 used this branch for a second run with the same name.
        first_branch, _ = candidates[0]
        legacy_branch = HubBranch(args, f"{first_branch.name}-{run_id[:8]}")
        candidates.insert(0, (legacy_branch, legacy_branch.fetch_listing()))
    for branch, listing in candidates:
        if listing.owner == run_id:
            return branch, listing
    return candidates[-1]
