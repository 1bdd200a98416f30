"""Folders served as the hub's models and data sets, to the hub's own client and inside this process."""

import hashlib
import re
from pathlib import Path
from urllib.parse import parse_qs

import datasets
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import _http

# The mock must use the same HTTP library as the hub's client, which changed to httpx2 in its version 2.
httpx = getattr(_http, "httpx2", None) or _http.httpx


class Hub:
    def __init__(self, root, monkeypatch):
        self.root, self.monkeypatch, self.downloads = root, monkeypatch, []

    def folder(self, name, kind="datasets"):
        (path := self.root / kind / name).mkdir(parents=True, exist_ok=True)
        return path

    def put(self, name, splits, features=None, config="default"):
        """Each split is a list of shards, and each shard a table of columns."""
        for split, shards in splits.items():
            for number, columns in enumerate(shards):
                path = self.folder(name) / config / f"{split}-{number:05d}-of-{len(shards):05d}.parquet"
                datasets.Dataset.from_dict(columns, features=features).to_parquet(path, batch_size=10)
        configs = [path.name for path in self.folder(name).iterdir() if path.is_dir()]
        listed = "".join(f"- config_name: {each}\n  data_dir: {each}\n" for each in configs)
        (self.folder(name) / "README.md").write_text(f"---\nconfigs:\n{listed}---\n")

    def go_offline(self, offline=True):
        for settings in (constants, datasets.config):
            self.monkeypatch.setattr(settings, "HF_HUB_OFFLINE", offline)
        huggingface_hub.HfFileSystem.clear_instance_cache()

    def answer(self, request):
        asked = re.fullmatch(
            r"/(api/)?(?:(datasets|models)/)?([^/]+/[^/]+)(?:/([^/]+)/([^/]+)/?(.*))?", request.url.path
        )
        if not asked or not (folder := self.root / (asked[2] or "models") / asked[3]).is_dir():
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        name, verb, path = asked[3], asked[4], asked[6]
        files = {str(each.relative_to(folder)): each for each in sorted(folder.rglob("*"))}
        hashes = {key: hashlib.sha1(each.read_bytes()).hexdigest() for key, each in files.items() if each.is_file()}
        commit = hashlib.sha1(repr(hashes).encode()).hexdigest()

        def entries(keys):
            kinds = {key: "file" if key in hashes else "directory" for key in keys if key in files}
            facts = {key: {"size": files[key].stat().st_size, "oid": hashes.get(key, "0")} for key in kinds}
            return httpx.Response(200, json=[{"type": kind, "path": key} | facts[key] for key, kind in kinds.items()])

        if verb in (None, "revision"):
            return httpx.Response(200, json={"id": name, "sha": commit, "siblings": [{"rfilename": k} for k in hashes]})
        if verb == "paths-info":
            return entries(parse_qs(request.read().decode())["paths"])
        if path and path not in files:
            return httpx.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if verb == "tree":
            deep = request.url.params.get("recursive", "").lower() == "true"
            return entries(key for key in files if Path(path) in Path(key).parents[: None if deep else 1])
        data, headers = files[path].read_bytes(), {"X-Repo-Commit": commit, "ETag": hashes[path]}
        if request.method == "HEAD":
            return httpx.Response(200, headers=headers | {"Content-Length": str(len(data))})
        self.downloads.append(path)
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
            return httpx.Response(206, content=data[int(span[1]) : int(span[2]) + 1], headers=headers)
        return httpx.Response(200, content=data, headers=headers)


def serving(tmp_path, monkeypatch):
    served = Hub(tmp_path / "hub", monkeypatch)
    served.go_offline(False)
    monkeypatch.setenv("PRUNELAB_CACHE", str(tmp_path / "cache/prunelab"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache/hub"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache/datasets")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "cache/downloads")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    hooks = {"request": [_http.hf_request_event_hook]}  # which refuses every request in offline mode
    huggingface_hub.set_client_factory(
        lambda: httpx.Client(transport=httpx.MockTransport(served.answer), event_hooks=hooks)
    )
    yield served
    huggingface_hub.set_client_factory(_http.default_client_factory)
