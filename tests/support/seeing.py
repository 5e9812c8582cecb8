"""Tiny checkpoints with vision towers, pictures for them, and transformers as their oracle."""

import base64
import io
import json
import struct
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer
from transformers.initialization import no_init_weights
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from rimuru.text.images.placing import interleaved
from rimuru.text.images.reading import ANYONE, ImageReader
from rimuru.text.images.settings import ImageSettings
from tests.support.checkpoints import save_tiny, use_plain_pytorch
from tests.support.engines import logprob_table

FAMILIES = "qwen3_5_moe", "qwen4_exp", "gemma4"
OPENER, PLACEHOLDER, CLOSER = 300, 301, 302  # after the tiny tokenizer's own
_QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 48,
    "num_heads": 2,
    "intermediate_size": 56,
    "patch_size": 4,
    "num_position_embeddings": 25,
}
_GEMMA_TOWER = {
    "num_hidden_layers": 2,
    "hidden_size": 40,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "intermediate_size": 56,
    "patch_size": 4,
    "position_embedding_size": 3360,
    "standardize": True,
}


class Seer:
    """Saves a checkpoint in `folder`, with `save` and its settings. `tower` changes vision_config."""

    def __init__(
        self, family, folder, tower=None, most_pixels=128 * 128, budget=70, save=save_tiny, **settings
    ):
        self.family, self.folder, self.is_gemma = family, folder, family == "gemma4"
        if self.is_gemma:
            settings = {"use_bidirectional_attention": "vision", "pad_token_id": 297} | settings
            names, vision = ("boi_token_id", "image_token_id", "eoi_token_id"), _GEMMA_TOWER | (tower or {})
            self.processor = Gemma4ImageProcessorPil(patch_size=vision["patch_size"], max_soft_tokens=budget)
            spellings = ["<|image>", "<|image|>", "<image|>"]
        else:
            names, vision = (
                ("vision_start_token_id", "image_token_id", "vision_end_token_id"),
                _QWEN_TOWER | (tower or {}),
            )
            self.processor = Qwen2VLImageProcessorPil(
                patch_size=vision["patch_size"],
                size={"shortest_edge": 4 * vision["patch_size"] ** 2, "longest_edge": most_pixels},
                image_mean=[0.5, 0.4, 0.3],
                image_std=[0.25, 0.5, 0.4],
            )
            spellings = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
        self.text = text = save(family, folder, **{"vocab_size": 304} | settings)
        if not self.is_gemma:
            vision["out_hidden_size"] = text.config.hidden_size
        config = AutoConfig.for_model(
            family,
            text_config=text.config.to_dict(),
            vision_config=vision,
            tie_word_embeddings=text.config.tie_word_embeddings,
            **dict(zip(names, (OPENER, PLACEHOLDER, CLOSER), strict=True)),
        )
        self.oracle = _with_tower(text, config, getattr(torch, settings.get("dtype", "float32")))
        self._save(config, names)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens(spellings, special_tokens=True)
        tokenizer.save_pretrained(folder)

    @property
    def sizes(self):
        """The processor's, as --mm-processor-kwargs. An mmproj file does not hold them."""
        if self.is_gemma:
            return {"max_soft_tokens": self.processor.max_soft_tokens}
        return {"size": dict(self.processor.size)}

    def prompt(self, limits, *parts, **sizes):
        """Tokens and images for the engine, from runs of tokens with a picture between each two."""
        if len(parts) == 1:
            return parts[0], ()
        reader = ImageReader(limits.images, ImageSettings(mm_processor_kwargs=sizes))
        images = reader.read(parts[1::2], ANYONE)
        return interleaved(parts[::2], images, limits.images.format.tokens, None)

    @torch.inference_mode()
    def logprobs(self, tokens, pictures):
        """[token, vocabulary], by transformers' own processor and model."""
        ids = torch.tensor([tokens], device=self.oracle.device)
        inputs = self.processor(list(pictures), return_tensors="pt").to(ids.device) if pictures else {}
        inputs.pop("num_soft_tokens_per_image", None)
        logits = self.oracle(
            ids, **inputs, mm_token_type_ids=(ids == PLACEHOLDER).int(), use_cache=False
        ).logits
        return logits[0].float().log_softmax(-1).cpu()

    def error(self, prompt, pictures, events):
        """The largest difference of a reply's log-probabilities from the oracle's."""
        expected = self.logprobs(prompt + [event.token for event in events[:-1]], pictures)[len(prompt) - 1 :]
        return float((logprob_table(events) - expected).abs().nan_to_num(torch.inf).max())

    def _save(self, config, names):
        stored = json.loads((path := self.folder / "config.json").read_text())
        own = {name: getattr(config, name) for name in names} | {
            "vision_config": config.vision_config.to_dict()
        }
        own["architectures"], stored["text_config"]["architectures"] = [type(self.oracle).__name__], None
        path.write_text(json.dumps(stored | own))
        weights = load_file(path := self.folder / "model.safetensors")
        dtype = weights["model.language_model.embed_tokens.weight"].dtype
        save_file(weights | {name: each.to(dtype) for name, each in tower_weights(self.oracle).items()}, path)
        self.processor.save_pretrained(self.folder)


def encodings(engine):
    encoder = engine._runner.images.encoder
    return mock.patch.object(encoder, "encode", wraps=encoder.encode)


def tower_weights(oracle):
    return {name: each for name, each in oracle.state_dict().items() if "vis" in name.split(".")[1]}


def _with_tower(text, config, dtype):
    with no_init_weights():
        model = AutoModelForImageTextToText.from_config(
            config, dtype=torch.float32, attn_implementation="sdpa"
        )
    model.model.language_model, model.lm_head = text.model, text.lm_head
    model.config.text_config = text.config
    use_plain_pytorch(model)
    generator = torch.Generator().manual_seed(1)
    for name, weight in tower_weights(model.eval().requires_grad_(False)).items():
        mean, deviation = 0.0, weight[0].numel() ** -0.5
        if "pos" in name and "embed" in name:
            deviation = 0.5
        elif name.endswith(("q_norm.weight", "k_norm.weight")):  # attention has no scale but these
            mean, deviation = len(weight) ** -0.25, 0.1
        elif weight.ndim == 1:
            mean, deviation = float(not name.endswith("bias")), 0.2
        weight.copy_(weight.normal_(mean, deviation, generator=generator).to(dtype))
    return model


def picture(width, height, seed=0):
    """Patches of colour with noise on them, so that both the whole and the detail matter."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 200, (5, 7, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(coarse) // 2 + random.integers(0, 128, (height, width, 3), np.uint8))


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(file, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(file).decode()}"


def declaring(width, height):
    """A small PNG whose header declares this size."""
    file = bytearray(file_of(Image.new("RGB", (1, 1))))
    struct.pack_into(">II", file, 16, width, height)
    struct.pack_into(">I", file, 29, zlib.crc32(file[12:29]))
    return bytes(file)


@contextmanager
def file_host(files):
    """A loopback server. By path, `files` has bytes, or the URL that it redirects to."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host.asked.append(self.path)
            host.may_answer.wait()
            file = files.get(self.path)
            with suppress(ConnectionError):
                self.send_response(404 if file is None else 302 if isinstance(file, str) else 200)
                if isinstance(file, str):
                    self.send_header("Location", file)
                self.end_headers()
                self.wfile.write(file if isinstance(file, bytes) else b"a secret")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        host.url, host.asked, host.may_answer = f"http://127.0.0.1:{host.server_port}", [], threading.Event()
        host.may_answer.set()
        threading.Thread(target=host.serve_forever, args=(0.01,)).start()
        try:
            yield host
        finally:
            host.may_answer.set()
            host.shutdown()
