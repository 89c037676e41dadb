"""Folders stand in for the Hugging Face hub and its cache, behind the three calls that Strata makes."""

import io
import shutil
from fnmatch import fnmatchcase

import huggingface_hub


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


class MockHub:
    def __init__(self, folder, monkeypatch):
        self._remote, self.cache = folder / "remote", folder / "cache"
        self.reads = []  # the size of each part of a file that was read without downloading it
        self.credentials = set()  # the revision and the token of each request
        monkeypatch.setattr(huggingface_hub, "list_repo_files", self._list)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", self._download)
        monkeypatch.setattr(huggingface_hub.HfFileSystem, "open", lambda hub, *a, **k: self._open(hub.token, *a, **k))

    def repository(self, name):
        (self._remote / name).mkdir(parents=True, exist_ok=True)
        return self._remote / name

    def downloaded(self):
        return files_in(self.cache)

    def _list(self, name, revision, token):
        self.credentials.add((revision, token))
        return files_in(self._remote / name)

    def _download(self, name, *, allow_patterns, revision, token, dry_run=False, **options):
        remote, local = self._remote / name, self.cache / name
        files = [f for f in self._list(name, revision, token) if any(fnmatchcase(f, p) for p in allow_patterns)]
        if dry_run:
            return [self._describe(remote / file, local / file, file) for file in files]
        for file in files:
            if not (local / file).exists():
                (local / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(remote / file, local / file)
        return str(local)

    def _describe(self, remote, local, name):
        return huggingface_hub.DryRunFileInfo(
            commit_hash="a" * 40, file_size=remote.stat().st_size, filename=name, local_path=str(local),
            is_cached=local.exists(), will_download=not local.exists(),
        )  # fmt: skip

    def _open(self, token, name, mode, revision, **options):
        self.credentials.add((revision, token))
        reads = self.reads

        class Remote(io.FileIO):
            def read(self, count):
                reads.append(len(data := super().read(count)))
                return data

        return Remote(self._remote / name)
