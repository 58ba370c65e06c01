"""The container behind saved models and checkpoints: one safetensors file with a JSON tree in its header."""

import hashlib
import json
import os
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

FORMAT_VERSION = 1
MOST_NESTING = 64
DRAFT_PREFIX = ".ppdeep-draft-"
_ABANDONED_AFTER = 600  # seconds in which a draft has not changed

PathLike = str | os.PathLike[str]


def digest(text: str, tensors: dict[str, Tensor]) -> str:
    checksum = hashlib.sha256(text.encode())
    for key, tensor in sorted(tensors.items()):
        checksum.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode())
        checksum.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def write(path: PathLike, tree: dict[str, Any]) -> None:
    """Write nested dicts, lists, scalars and tensors. The old file stays whole until the new one is."""
    tensors: dict[str, Tensor] = {}

    def set_aside(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value.item()  # a NumPy scalar
        key = str(len(tensors))
        tensors[key] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return {"$tensor": key}

    _check_nesting(tree)
    text = json.dumps(tree, default=set_aside)
    header = {"ppdeep": str(FORMAT_VERSION), "tree": text, "sha256": digest(text, tensors)}
    content = safetensors.torch.save(tensors, header)
    target = Path(path).resolve()
    _remove_abandoned_drafts(target.parent)  # first, as they may be what fills the disk
    draft = target.with_name(DRAFT_PREFIX + uuid.uuid4().hex)
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    """Known by their age, since a live writer may be another process, or on another machine."""
    for draft in folder.glob(DRAFT_PREFIX + "[0-9a-f]" * 32):
        with suppress(FileNotFoundError, PermissionError):  # just renamed, or another user's
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER:
                draft.unlink()


def read(path: PathLike) -> dict[str, Any]:
    """The tree that `write` was given. It takes memory in proportion to the file's size."""
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            header = file.metadata() or {}
            _check_version(header.get("ppdeep", ""), path)
            # Cloned, so that nothing keeps the file mapped once it is replaced.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, RuntimeError, TypeError) as error:  # torch refuses a shape or type
        raise ValueError(f"{path} is cut short, damaged or not a ppdeep file ({error}).") from error
    if header.get("sha256") != digest(header.get("tree", ""), tensors):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum.")
    try:
        # Each tensor serves once, or a small file could stand for any amount of weights.
        tree = json.loads(
            header["tree"], object_hook=lambda d: tensors.pop(d["$tensor"]) if "$tensor" in d else d
        )
        _check_nesting(tree)
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its tree cannot be read ({error!r:.200}).") from error
    if not isinstance(tree, dict):
        raise ValueError(f"{path} is damaged: its tree is a {type(tree).__name__}.")
    return tree


def _check_version(version: str, path: PathLike) -> None:
    if version == str(FORMAT_VERSION):
        return
    if not version.isdecimal() or len(version) > 6 or int(version) <= FORMAT_VERSION:
        raise ValueError(f"{path} was not written by ppdeep.")
    raise ValueError(
        f"{path} has format version {version}, and this ppdeep reads version {FORMAT_VERSION}. Upgrade ppdeep."
    )


def _check_nesting(tree: Any) -> None:
    level = [tree]
    for _ in range(MOST_NESTING + 1):
        held = (node.values() if isinstance(node, dict) else node for node in level if _branches(node))
        level = [item for items in held for item in items]
    if level:
        raise ValueError(f"A file holds at most {MOST_NESTING} levels of nested parts and lists.")


def _branches(node: Any) -> bool:
    return isinstance(node, dict | list | tuple)
