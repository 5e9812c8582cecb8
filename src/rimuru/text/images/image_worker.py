"""Decodes images in a process whose time and memory are limited, since clients choose the files.

It is run as a script and imports nothing of Rimuru or transformers, so that it starts in a moment.
"""

import contextlib
import io
import runpy
import struct
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from urllib.parse import unquote_to_bytes

from PIL import ExifTags, Image, ImageMath, PngImagePlugin, UnidentifiedImageError
from pydantic_core import SchemaValidator, ValidationError, core_schema

# An answer is a size with pixels or a file, or zeros and a cause. It is never a pickle, since a file made it.
SIZE = struct.Struct("II")
FORMATS = "PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"
MAX_PIXELS = 1 << 26
MAX_JPEG_PIXELS = 4 * MAX_PIXELS  # its decoder can halve each side as it goes

_STRIPS = 4
_TURNS = {  # by EXIF's orientation
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
# It takes either alphabet, with or without padding, several times as fast as the standard library.
_BASE64 = SchemaValidator(core_schema.bytes_schema(), core_schema.CoreConfig(val_json_bytes="base64"))

Size = tuple[int, int]  # width and height


def scaled(image: Image.Image, size: Size) -> tuple[Size, bytes]:
    """RGB, upright and over white. `size` is for the image as it lies, and turns with it."""
    declared, upright = image.size, _upright(image)
    if upright.size != declared:
        size = size[1], size[0]
    if upright.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, and so no stated range, so save it with 8 or 16")
    if upright.mode.startswith("I;16"):
        upright = _in_eight_bits(upright)
    if upright.has_transparency_data:
        upright = upright if upright.mode == "RGBA" else upright.convert("RGBA")
        white = Image.new("RGB", upright.size, "white")
        white.paste(upright, mask=upright)
        upright = white
    upright = upright if upright.mode == "RGB" else upright.convert("RGB")
    return size, _resized(upright, size).tobytes()


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's own function also writes the EXIF again, which fails on any odd tag."""
    image.load()
    turn = None
    with contextlib.suppress(Exception):  # viewers show an image with damaged EXIF as it lies
        turn = _TURNS.get(image.getexif()[ExifTags.Base.Orientation])
    return image if turn is None else image.transpose(Image.Transpose[turn])


def _in_eight_bits(grey: Image.Image) -> Image.Image:
    """A plain conversion would clip it."""
    wide = grey.convert("I")
    narrow = wide.point(lambda value: value / 257 + 0.5).convert("L")
    narrow.info.pop("transparency", None)
    if (clear := grey.info.get("transparency")) is not None:
        narrow.putalpha(
            ImageMath.lambda_eval(lambda own: (own["wide"] != clear) * 255, wide=wide).convert("L")
        )
    return narrow


def _resized(image: Image.Image, size: Size) -> Image.Image:
    """Most screenshots keep their width. Upright strips then give the same pixels, side by side."""
    (width, height), step = image.size, -(-image.width // _STRIPS)
    if size == image.size:
        return image
    if size[0] != width:
        return image.resize(size, Image.Resampling.BICUBIC)

    def resize(left: int) -> None:
        strip = image.crop((left, 0, min(left + step, width), height))
        whole.paste(strip.resize((strip.width, size[1]), Image.Resampling.BICUBIC), (left, 0))

    whole = Image.new("RGB", size, None)
    with ThreadPoolExecutor(_STRIPS) as threads:
        list(threads.map(resize, range(0, width, step)))
    return whole


def _read(data: bytes, is_base64: bool, size: Size | None) -> tuple[Size, bytes]:
    """Without a size to scale it to, it gives the size that the header declares, and the file."""
    if is_base64:
        data = _BASE64.validate_python(b"".join(unquote_to_bytes(data).split()).decode(errors="replace"))
    if data[4:8] == b"ftyp" and data[8:11] in (b"hei", b"hev"):
        raise ValueError("it is in HEIC, which is not read, so save it as JPEG or PNG")
    with Image.open(io.BytesIO(data), formats=FORMATS) as image:
        (width, height), is_jpeg = image.size, image.format in ("JPEG", "MPO")
        if width * height > (most := MAX_JPEG_PIXELS if is_jpeg else MAX_PIXELS):
            raise ValueError(
                f"it has {width} x {height} pixels, over the limit of {most:,}, so scale it down"
            )
        if width * height > MAX_PIXELS:
            image.draft(None, (width // 2, height // 2))
        return (image.size, data) if size is None else scaled(image, size)


def _answer(data: bytes, is_base64: bool, size: Size | None) -> bytes:
    try:
        size, pixels = _read(data, is_base64, size)
        return SIZE.pack(*size) + pixels
    except UnidentifiedImageError:
        cause = f"it is damaged, or in none of the formats {', '.join(FORMATS)}"
    except ValidationError:
        cause = "its Base64 is damaged"
    except MemoryError:
        cause = "decoding it takes too much memory, so scale it down"
    except Exception as error:  # each of Pillow's decoders fails in its own way
        cause = str(error)[:300]
    return SIZE.pack(0, 0) + cause.encode(errors="replace")


if __name__ == "__main__":
    Image.MAX_IMAGE_PIXELS = None  # the limits here take its place
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors leave megabytes of history
    Image.core.set_blocks_max(4)  # of 16 MiB, kept between images, since fresh pages are slow to touch
    warnings.simplefilter("ignore")  # they would put clients' metadata in the log
    serve = runpy.run_path(str(Path(__file__).parents[1] / "worker_loop.py"))["serve"]
    serve(Connection(int(sys.argv[1])), int(sys.argv[2]), _answer)
