"""Reads a directory of images, with one subdirectory for each class, as records."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

IMAGE_COLUMN = "image"
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_THUMBNAIL_SIZE = (160, 160)


def iter_image_records(path: Path) -> Iterator[dict[str, Any]]:
    """Yield a record for the image at `path`, or for each one below it, in order of their paths."""
    root = path.resolve()
    for file in sorted(root.rglob("*")) if root.is_dir() else [root]:
        names = file.relative_to(root).parts
        is_hidden = any(name.startswith((".", "__MACOSX")) for name in names)
        if file.suffix.lower() in _SUFFIXES and file.is_file() and not is_hidden:
            label = file.parent.name if len(names) > 1 else None
            digest = xxhash.xxh3_64_hexdigest(file.read_bytes())
            yield {IMAGE_COLUMN: str(file), "label": label, "digest": digest}


def load_image(path: str) -> Any:
    """Return the upright RGB image. Raise `OSError` if it cannot be decoded or is too large."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (Image.DecompressionBombError, ValueError, SyntaxError) as error:
        raise OSError(error) from error


def render_thumbnail(path: str) -> bytes | None:
    """Return a small JPEG of the image, or None if it has been removed."""
    try:
        image, stream = load_image(path), io.BytesIO()
    except OSError:
        return None
    image.thumbnail(_THUMBNAIL_SIZE)
    image.save(stream, "JPEG")
    return stream.getvalue()
