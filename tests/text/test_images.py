"""Images as phones and screenshot tools save them, their URLs, and their places in a prompt."""

import base64
import io
import struct
from dataclasses import replace
from urllib.parse import quote

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from rimuru.engine.ipc import pixels
from rimuru.errors import RequestError, StartupError
from rimuru.images import ImageFormat, ImageLimits, ImageTokens, PromptImage
from rimuru.records import Limits
from rimuru.text.images import fetching, image_worker
from rimuru.text.images.placing import interleaved, split_at_placeholders
from rimuru.text.images.reading import ANYONE, ImageReader, Reader
from rimuru.text.images.settings import ImageSettings
from rimuru.text.prompts import Prompter
from rimuru.text.tokenizer import Tokenizer
from tests.support import families
from tests.support.scripted import save_tokenizer
from tests.support.seeing import data_url, declaring, file_host, file_of, picture

IDS = ImageTokens(7, 8, 9)
QWEN = ImageFormat(tokens=IDS, patch_size=16, merge=2, min_pixels=1024, max_pixels=1 << 24)
GEMMA = ImageFormat(tokens=IDS, patch_size=16, merge=3, budget=280)
PHOTO = picture(7, 5).resize((96, 64))  # smooth, and a size that needs no scaling
PNG = file_of(PHOTO)


def read(source, format=QWEN, reader=ANYONE, **settings):
    source = data_url(source) if isinstance(source, bytes) else source
    (image,) = ImageReader(ImageLimits(format, 1 << 20, ""), ImageSettings(**settings)).read([source], reader)
    return image


def values(image):
    return np.frombuffer(image.pixels, np.uint8).reshape(image.rows * 32, image.columns * 32, 3).astype(int)


def turned(format, **options):
    """Its EXIF also has a resolution that is text, as some editors leave it."""
    entries = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4)
    return file_of(PHOTO.transpose(Image.Transpose.ROTATE_90), format, exif=exif, **options)


GREY, PALETTE = PHOTO.convert("L"), PHOTO.quantize(16)
HALF_CLEAR = Image.merge("RGBA", [*PHOTO.split(), Image.new("L", PHOTO.size, 128)])
FIRST_CLEAR = np.where(np.asarray(PALETTE)[..., None] == 0, 255, np.asarray(PALETTE.convert("RGB")))
HISTORY = PngImagePlugin.PngInfo()
HISTORY.add_itxt("XML:com.adobe.xmp", "x" * (1 << 21), zip=True)
SAVED = {
    "lossless-webp": (file_of(PHOTO, "WEBP", lossless=True), PHOTO, 0),
    "bmp": (file_of(PHOTO, "BMP"), PHOTO, 0),
    "turned-jpeg": (turned("JPEG", quality=98, subsampling=0, progressive=True), PHOTO, 5),
    "turned-png": (turned("PNG"), PHOTO, 0),
    "turned-webp": (turned("WEBP", lossless=True), PHOTO, 0),
    "turned-tiff": (
        file_of(PHOTO.transpose(Image.Transpose.ROTATE_90), "TIFF", tiffinfo={0x112: 6}),
        PHOTO,
        0,
    ),
    "two-pictures-jpeg": (file_of(PHOTO, "MPO", save_all=True, append_images=[GREY], quality=98), PHOTO, 8),
    "cmyk": (file_of(PHOTO.convert("CMYK"), "JPEG", quality=98), PHOTO, 5),
    "16-bit": (file_of(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY.convert("RGB"), 0),
    "16-bit-with-a-clear-grey": (
        file_of(Image.fromarray(np.resize(np.uint16([1000, 1001]), (64, 96))), transparency=1000),
        np.resize([[255] * 3, [4] * 3], (64, 96, 3)),
        0,
    ),
    "long-history": (file_of(PHOTO, pnginfo=HISTORY), PHOTO, 0),
    "damaged-exif": (file_of(PHOTO, exif=b"Exif\0\0junk"), PHOTO, 0),
    "one-bit": (file_of(GREY.convert("1")), GREY.convert("1").convert("RGB"), 0),
    "translucent": (file_of(HALF_CLEAR), (np.asarray(PHOTO) + 255.0) / 2, 1.5),
    "clear-grey": (file_of(Image.new("LA", PHOTO.size)), np.full((64, 96, 3), 255), 0),
    "palette-with-a-clear-colour": (file_of(PALETTE, transparency=0), FIRST_CLEAR, 0),
    "animated-gif": (file_of(PALETTE, "GIF", save_all=True, append_images=[GREY]), PALETTE.convert("RGB"), 0),
}


@pytest.mark.parametrize(("file", "expected", "tolerance"), SAVED.values(), ids=SAVED)
def test_a_file_reads_as_a_viewer_shows_it(file, expected, tolerance):
    assert abs(values(read(file)) - np.asarray(expected)).max() <= tolerance


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_file_that_python_has_only_opened_may_be_given_twice_and_is_turned(orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    lazy, other = (Image.open(io.BytesIO(file_of(PHOTO, exif=exif))) for _ in range(2))
    images = ImageReader(ImageLimits(QWEN, 99, ""), ImageSettings()).read([lazy] * 4, ANYONE)
    assert {each.pixels for each in images} == {ImageOps.exif_transpose(other).tobytes()}


def test_the_digest_stands_for_the_pixels_and_the_salt_alone():
    lines, bare = base64.encodebytes(PNG).decode(), base64.urlsafe_b64encode(PNG).decode().rstrip("=")
    alike = [
        PHOTO,
        np.asarray(PHOTO),
        SAVED["bmp"][0],
        f"DATA:image/jpeg;name=a;BASE64,{lines}",
        f"data:;base64,{bare}",
        f"data:;base64,{quote(lines, safe='')}",
    ]
    assert {read(each).digest for each in alike} == {read(PNG).digest}
    flat = [Image.new("RGB", size) for size in ((64, 32), (32, 64))]
    assert len({each.digest for each in (read(PNG), read(PNG, reader=Reader("b")), *map(read, flat))}) == 4


@pytest.mark.parametrize(
    ("format", "sizes", "tokens"),
    [
        (QWEN, {}, 2040),
        (QWEN, {"max_pixels": 1 << 20, "fps": 2}, 24 * 42),
        (QWEN, {"size": {"longest_edge": 1 << 20}}, 24 * 42),
        (GEMMA, {"max_pixels": 1024}, 264),
        (GEMMA, {"max_soft_tokens": 1120}, 1100),
    ],
)
def test_a_screenshot_takes_the_tokens_that_the_settings_give_it(format, sizes, tokens):
    assert read(Image.new("RGB", (1920, 1080)), format, mm_processor_kwargs=sizes).tokens == tokens


@pytest.mark.parametrize("size", [(128, 131), (128, 57), (301, 64)])
def test_scaling_in_strips_changes_no_pixel(size):
    photo = picture(*size)
    assert (
        image_worker.scaled(photo, (128, 64))[1]
        == photo.resize((128, 64), Image.Resampling.BICUBIC).tobytes()
    )


def test_a_jpeg_beyond_the_limit_is_halved_as_it_is_decoded(monkeypatch):
    monkeypatch.setattr(image_worker, "MAX_PIXELS", 96 * 64 - 1)
    assert image_worker._read(file_of(PHOTO, "JPEG"), False, None)[0] == (48, 32)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (file_of(PHOTO, "JPEG")[:-300], "truncated"),
        (b"", "none of the formats"),
        (file_of(PHOTO, "EPS"), "none of the formats"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "HEIC"),
        (declaring(8193, 8192), "over the limit of 67,108,864"),
        (declaring(9000, 2), "too narrow"),
        ("data:image/png;base64,A", "Base64 is damaged"),
        ("data:image/png,abc", "not in Base64"),
        (file_of(GREY.convert("F"), "TIFF"), "32 bits"),
        (np.zeros((3, 64, 64)), "must hold bytes"),
        (None, "no URL and no data"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused_with_its_cause(source, cause):
    with pytest.raises(RequestError, match=f"Image 1 cannot be read: .*{cause}"):
        read(source)


def test_no_local_file_is_read(tmp_path):
    (path := tmp_path / "photo.png").write_bytes(PNG)
    for url in (str(path), path.as_uri()):
        with pytest.raises(RequestError, match="no local file is read"):
            read(url, allowed_media_domains=["127.0.0.1"])


def test_only_listed_hosts_are_asked_even_after_a_redirect():
    listed = {"allowed_media_domains": ["127.0.0.1"]}
    with file_host({"/photo": PNG}) as other:
        by_name = f"localhost:{other.server_port}/photo"
        files = {"/photo": PNG, "/moved": "/photo", "/away": f"http://{by_name}", "/round": "/round"}
        with file_host(files) as host:
            assert read(f"{host.url}/moved", **listed).digest == read(PNG).digest
            for url, cause in (
                (f"{host.url}/away", "redirected to, 'localhost', is not in --allowed-media-domains"),
                (f"http://127.0.0.1@{by_name}", "'localhost', is not in"),
                (f"{host.url}/round", "redirected over 5 times"),
                (f"{host.url}/none", "status 404$"),
            ):
                with pytest.raises(RequestError, match=cause):
                    read(url, **listed)
        for hosts in ([], ["*.localhost", "host"]):
            with pytest.raises(RequestError, match="is not in"):
                read(f"http://{by_name}", allowed_media_domains=hosts)
    assert other.asked == []


def test_a_fetch_is_held_to_a_size_and_a_time(monkeypatch):
    monkeypatch.setattr(fetching, "MAX_FILE_BYTES", len(PNG) - 1)
    with file_host({"/photo": PNG}) as host:
        with pytest.raises(RequestError, match="over the limit"):
            fetching.fetch(f"{host.url}/photo", ["127.0.0.1"])
        host.may_answer.clear()
        monkeypatch.setattr(fetching, "FETCH_SECONDS", 0.2)
        with pytest.raises(RequestError, match=r"took over 0\.2 s"):
            fetching.fetch(f"{host.url}/photo", ["127.0.0.1"])


@pytest.mark.parametrize(
    "settings",
    [
        {"allowed_media_domains": ["https://example.com"]},
        {"allowed_media_domains": ["*"]},
        {"allowed_media_domains": "example.com"},
        {"limit_mm_per_prompt": {"image": "4"}},
        {"mm_processor_kwargs": {"max_pixels": 0}},
    ],
)
def test_a_bad_setting_names_its_flag(settings):
    with pytest.raises(StartupError, match="--" + next(iter(settings)).replace("_", "-")):
        ImageSettings(**settings)


@pytest.mark.parametrize(("keep", "kept"), [(None, 10), (9, 9), (8, 8), (7, 4), (5, 4), (4, 4), (3, 1)])
def test_truncation_never_cuts_an_image(keep, kept):
    images = [PromptImage(0, 1, 2, False), PromptImage(0, 1, 1, False)]
    tokens, placed = interleaved([[1, 2], [], [3]], images, IDS, keep)
    assert tokens == [1, 2, 7, 8, 8, 9, 7, 8, 9, 3][-kept:]
    assert [n for each in placed for n in range(each.start, each.stop)] == [
        n for n, t in enumerate(tokens) if t == 8
    ]


def test_a_written_prompt_needs_a_placeholder_for_each_image_with_or_without_its_brackets():
    assert split_at_placeholders([1, 7, 8, 9, 2, 8, 8], IDS, 3) == [[1], [2], [], []]
    with pytest.raises(RequestError, match=r"1 image placeholders .* for 2 images"):
        split_at_placeholders([7, 8, 9], IDS, 2)


def test_pixels_cross_to_the_engine_once_while_both_ends_hold_them(monkeypatch):
    monkeypatch.setattr(pixels, "_SHARED_BYTES", 2)
    sender, receiver, base = pixels.SharedPixels(), pixels.SharedPixels(), PromptImage(0, 1, 1, False)
    images = [replace(base, digest=name.encode(), pixels=name.encode()) for name in "abaacba"]
    sent = list(map(sender.to_send, images))
    assert b"".join(each.pixels for each in sent) == b"abcba"
    assert list(map(receiver.received, sent)) == images


@pytest.mark.parametrize(
    ("name", "tokens", "spelt"),
    [
        ("Qwen3.5.jinja", ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"), slice(3)),
        ("google-gemma-4-31B-it.jinja", ("<|image>", "<|image|>", "<image|>", *families.GEMMA), slice(1, 2)),
    ],
)
def test_a_prompt_is_what_the_published_template_makes_of_the_same_parts(tmp_path, name, tokens, spelt):
    if not (path := families.PUBLISHED / name).is_file():
        pytest.skip("needs the published templates")
    tokenizer = Tokenizer(save_tokenizer(tmp_path, path.read_text(), tokens))
    ids = ImageTokens(*map(tokenizer.vocabulary.added_ids.get, tokens[:3]))
    prompter = Prompter(tokenizer, Limits(999, 4096, 4096, 0, ImageLimits(replace(QWEN, tokens=ids), 99, "")))
    image, (before, after) = (
        {"type": "image", "image": PHOTO},
        ({"type": "text", "text": t} for t in (" A ", "\nB\n")),
    )
    messages = [{"role": "user", "content": [before, image, image, after]}]
    variables = {"add_vision_id": name.startswith("Qwen")}
    expected = tokenizer.pretrained.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, **variables
    )
    assert prompter.chat(messages, variables).text == expected.replace(
        "".join(tokens[spelt]), "".join(tokens[:3])
    )
