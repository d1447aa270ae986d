"""MNIST and Fashion-MNIST, from LEARNSCOPE_DATA or a checksummed download."""

import gzip
import hashlib
import os
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from learnscope.errors import LearnscopeError, summarize_error

MIRRORS = {
    "mnist": "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "fashion-mnist": "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
}
# Digests of the decompressed bytes, since mirrors compress them differently.
SHA256 = {
    "mnist": {
        "t10k-images": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "t10k-labels": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        "train-images": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "train-labels": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    },
    "fashion-mnist": {
        "t10k-images": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "t10k-labels": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        "train-images": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "train-labels": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    },
}
_MEAN_AND_STD = {"mnist": (0.1307, 0.3081), "fashion-mnist": (0.2860, 0.3530)}


def load_images(dataset: str, train: bool) -> tuple[Tensor, Tensor]:
    """Return standardized `[images, 784]` pixels and their labels."""
    split = "train" if train else "t10k"
    pixels = _read_bytes(dataset, f"{split}-images-idx3-ubyte.gz")[16:]  # skips the header
    labels = _read_bytes(dataset, f"{split}-labels-idx1-ubyte.gz")[8:]
    mean, std = _MEAN_AND_STD[dataset]
    images = torch.tensor(pixels).view(-1, 784).float().div_(255).sub_(mean).div_(std)
    return images, torch.tensor(labels).long()


def _read_bytes(dataset: str, filename: str) -> np.ndarray:
    data_directory = os.environ.get("LEARNSCOPE_DATA")
    path = Path(data_directory or "") / dataset / filename
    if not (data_directory and path.exists()):
        path = _download_file(dataset, filename)
    with suppress(OSError, EOFError, zlib.error):
        content = gzip.decompress(path.read_bytes())
        if hashlib.sha256(content).hexdigest() == SHA256[dataset][filename.partition("-idx")[0]]:
            return np.frombuffer(content, np.uint8)
    raise LearnscopeError(f"{path} fails its checksum. Delete it, and it will be downloaded.")


def _download_file(dataset: str, filename: str) -> Path:
    import pooch

    url = MIRRORS[dataset] + filename
    try:
        return Path(pooch.retrieve(url, None, filename, pooch.os_cache("learnscope") / dataset))
    except OSError as error:
        raise LearnscopeError(
            f"Cannot download {url} ({summarize_error(error)[:80]}). Put the file in "
            f"DIR/{dataset}/ and set LEARNSCOPE_DATA=DIR."
        ) from error
