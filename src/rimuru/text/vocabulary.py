"""What each token stands for."""

import functools
import re
from collections.abc import Sequence

import tokenizers

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Vocabulary:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self.backend = backend
        self._added = backend.get_added_tokens_decoder()
        self.added_ids = {added.content: token for token, added in self._added.items()}
        self.special = frozenset(token for token, added in self._added.items() if added.special)
        decoder = repr(backend.decoder)
        self._byte_level = "ByteLevel" in decoder
        self._byte_fallback = "ByteFallback" in decoder
        self._byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
        self.label = functools.cache(self._label)

    def has_text(self, token: int) -> bool:
        """False for special tokens, and for the ids with which a model pads its vocabulary."""
        return token not in self.special and self.backend.id_to_token(token) is not None

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(tokens, skip_special_tokens=True)

    def raw_bytes(self, token: int) -> bytes:
        """They may be part of a character."""
        piece = self.backend.id_to_token(token) or ""
        if token in self._added:
            return piece.encode()
        if self._byte_level and all(character in self._byte_of for character in piece):
            return bytes(self._byte_of[character] for character in piece)
        if self._byte_fallback and (match := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()  # SentencePiece's space

    def _label(self, token: int) -> str:
        """The token's name in logprobs. Tokens that are not text get names that tell them apart."""
        raw = self.raw_bytes(token)
        try:
            return raw.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
