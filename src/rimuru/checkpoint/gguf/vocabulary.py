"""Makes a tokenizer's files, the end tokens and the sampling defaults from a GGUF file's metadata."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from rimuru.checkpoint import file_names as names
from rimuru.errors import StartupError


class SplittingRule(NamedTuple):
    """A file only names the rule by which text is cut into words before pairs are merged."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before has left
    whole_words: bool = False  # a word that is a token is taken as it is
    adds_bos: bool = False  # unless the file says


_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DEEPSEEK = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: int, letters: str = r"\p{L}") -> tuple[str]:
    return (
        rf"{_ENDING}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",
    )


def _cased_words(digits: int, ending: str = "") -> tuple[str]:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


# By `tokenizer.ggml.pre`.
SPLITTING_RULES = {
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), SplittingRule(_words(1))),
    "qwen35": SplittingRule(_words(1, r"\p{L}\p{M}")),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), SplittingRule(_words(3), True, adds_bos=True)),
    **dict.fromkeys(("dbrx", "smaug-bpe", "chatglm-bpe"), SplittingRule(_words(3))),
    **dict.fromkeys(("glm4", "glm5"), SplittingRule(_words(3), True)),
    **dict.fromkeys(
        ("deepseek-v3", "joyai-llm"),
        SplittingRule((r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK)),
    ),
    **dict.fromkeys(("gpt-4o", "minimax-m2"), SplittingRule(_cased_words(3, f"{_ENDING}?"))),
    **dict.fromkeys(("tekken", "pixtral"), SplittingRule(_cased_words(1), True, adds_bos=True)),
    **dict.fromkeys(("refact", "starcoder", "smollm"), SplittingRule((r"\p{N}", _GPT2))),
    "gpt-2": SplittingRule((_GPT2,)),
}

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = range(1, 6)  # kinds of token
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's
_LONGEST_PIECE = 512  # characters, which is the most that SentencePiece allows
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file says
_NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file keeps one of the several end tokens that a model may have, so the others are known by their text.
_ENDS = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|return|>",
    "<|call|>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
)
_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_SAMPLING |= {name: name for name in ("top_k", "top_p", "min_p")}


class GgufVocabulary:
    """Making one checks all that is quick to check."""

    def __init__(
        self, metadata: Mapping[str, Any], model: str, vocab_size: int, pre_tokenizer: str | None = None
    ) -> None:
        self._metadata, self._model = metadata, model
        if (kind := self._get("model")) not in ("gpt2", "llama", "gemma4"):
            raise self._refusal("model", "'gpt2' (byte-level BPE), 'llama' (SentencePiece) or 'gemma4'")
        # Gemma's is SentencePiece with its merges listed. Ollama calls it 'llama', and its scores are void.
        self._rule, self._is_gemma = None, kind != "gpt2" and "gemma4" in (kind, self._get("pre"))
        if kind == "gpt2":
            if (name := pre_tokenizer or self._get("pre")) not in tuple(SPLITTING_RULES):
                raise self._refusal("pre", f"a pre-tokenizer known here ({', '.join(SPLITTING_RULES)})")
            self._rule = SPLITTING_RULES[name]
        tokens = self._list("tokens", str)
        kinds = self._list("token_type", int, len(tokens))
        # By id. The unused only pad the vocabulary, and have no text.
        self._tokens = {index: text for index, text in enumerate(tokens) if text and kinds[index] != _UNUSED}
        self._kinds = list(kinds)
        if not self._tokens or max(self._tokens) >= vocab_size:
            raise self._refusal("tokens", f"from 1 to {vocab_size} tokens, which the embedding has rows for")
        if len(set(self._tokens.values())) < len(self._tokens):
            raise self._refusal("tokens", "a list in which no token comes twice")
        self.end_tokens = self._end_tokens()
        for index in self.end_tokens:
            if kinds[index] == _NORMAL:  # as published files of Gemma 4 have <eos>
                self._kinds[index] = _CONTROL

    def files(self) -> dict[str, str]:
        """By name, as transformers would save them."""
        # A name would make an ordinary token special, and a config's stray pad_token_id of 0 is "!".
        added = self._added()
        named = {key: added.get(self._id(name)) for key, name in _NAMED.items()}
        sampling = {key: self._metadata.get(f"general.sampling.{name}") for key, name in _SAMPLING.items()}
        sampling["suppress_tokens"] = self._get("suppress_tokens")
        files = {
            names.TOKENIZER: json.dumps(self._tokenizer()),
            names.TOKENIZER_CONFIG: json.dumps({key: text for key, text in named.items() if text}),
            names.GENERATION_CONFIG: json.dumps(sampling),
        }
        for file, suffix in ((names.TEMPLATE, ""), (names.TOOL_TEMPLATE, ".tool_use")):
            if template := self._metadata.get(f"tokenizer.chat_template{suffix}"):
                files[file] = str(template)
        return files

    def _end_tokens(self) -> frozenset[int]:
        ends = {self._id(name) for name in ("eos", "eot", "eom")}
        if self._get("eos_token_ids") is not None:  # Ollama's key
            ends.update(self._list("eos_token_ids", int))
        ends.update(index for index, text in self._tokens.items() if text in _ENDS)
        return frozenset(ends & self._tokens.keys())

    def _added(self) -> dict[int, str]:
        kinds = self._kinds
        return {index: text for index, text in self._tokens.items() if _UNKNOWN <= kinds[index] < _UNUSED}

    def _tokenizer(self) -> dict[str, Any]:
        ids, added = {text: index for index, text in self._tokens.items()}, self._added()
        steps = self._sentencepiece(ids) if self._rule is None else self._byte_pairs(ids, self._rule)
        # Added tokens that the model lacks are numbered on from its size. It is better that it lacks them,
        # or it might find one in a word that only spells it.
        in_use = {"".join(pair) for pair in steps["model"]["merges"]}
        while (last := len(ids) - 1) in added and last == next(reversed(ids.values())):
            if self._kinds[last] == _UNKNOWN or added[last] in in_use:
                break
            ids.popitem()
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return steps | {
            "version": "1.0",
            "added_tokens": [
                {"id": index, "content": text, "special": self._kinds[index] != _USER_DEFINED} | flags
                for index, text in added.items()
            ],
            "post_processor": self._post_processor(),
        }

    def _listed_merges(self, ids: dict[str, int]) -> list[list[str]]:
        merges = [merge.split(" ") for merge in self._list("merges", str)]
        if not all(
            len(pair) == 2 and pair[0] in ids and pair[1] in ids and "".join(pair) in ids for pair in merges
        ):
            raise self._refusal("merges", "pairs of tokens that each make a token")
        return merges

    def _byte_pairs(self, ids: dict[str, int], rule: SplittingRule) -> dict[str, Any]:
        merges = self._listed_merges(ids)
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        cuts = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in rule.patterns
        ]
        return {
            "normalizer": {"type": "NFC"} if self._get("normalizer.nfc") else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*cuts, as_bytes]},
            "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": rule.whole_words},
            "decoder": as_bytes,
        }

    def _scored_merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the neighbours that make the best-scored token, the leftmost among equals."""
        scores = self._list("scores", float, len(self._kinds))
        pieces = {text: scores[index] for text, index in ids.items() if self._kinds[index] == _NORMAL}
        if len(set(pieces.values())) == 1:  # converted without scores, which fall as ids rise
            pieces = {text: -ids[text] for text in pieces}
        merges = [
            (text[:cut], text[cut:])
            for text in pieces
            for cut in range(1, min(len(text), _LONGEST_PIECE))
            if text[:cut] in pieces and text[cut:] in pieces
        ]
        merges.sort(key=lambda pair: (-pieces["".join(pair)], -len(pair[0]), -len(pair[1])))
        return merges

    def _sentencepiece(self, ids: dict[str, int]) -> dict[str, Any]:
        merges = self._listed_merges(ids) if self._is_gemma else self._scored_merges(ids)
        scheme = self._get("metaspace.prepend_scheme")
        prefixed = self._get("add_space_prefix") is not False and scheme != "never" and not self._is_gemma
        normalizers = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        decoders: list[dict[str, Any]] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
        decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
        if prefixed:
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        if prefixed and scheme != "first":
            normalizers.append({"type": "Prepend", "prepend": _SPACE})
        at_start = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False}
        unknown = next((text for text, index in ids.items() if self._kinds[index] == _UNKNOWN), None)
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": at_start if prefixed and scheme == "first" else None,
            "model": {
                "type": "BPE",
                "vocab": ids,
                "merges": merges,
                "byte_fallback": True,
                "unk_token": unknown,
            },
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _post_processor(self) -> dict[str, Any]:
        special: dict[str, Any] = {}

        def added(name: str, by_default: bool) -> list[dict[str, Any]]:
            text = self._tokens.get(index := self._id(name))
            if text is None or not self._metadata.get(f"tokenizer.ggml.add_{name}_token", by_default):
                return []
            special[text] = {"id": text, "ids": [index], "tokens": [text]}
            return [{"SpecialToken": {"id": text, "type_id": 0}}]

        first, second = ({"Sequence": {"id": letter, "type_id": 0}} for letter in "AB")
        single = [*added("bos", self._rule is None or self._rule.adds_bos), first, *added("eos", False)]
        return {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, second],
            "special_tokens": special,
        }

    def _get(self, key: str) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}")

    def _id(self, name: str) -> int:
        """-1 for none."""
        key = f"{name}_token_id"
        if (index := self._get(key)) is not None and type(index) is not int:
            raise self._refusal(key, "a token's id")
        return (-1 if self._rule else _SENTENCEPIECE_IDS.get(name, -1)) if index is None else index

    def _list(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        items = self._get(key)
        if not isinstance(items, list) or (items and type(items[0]) is not kind):
            raise self._refusal(key, f"a list of {kind.__name__}")
        if length not in (None, len(items)):
            raise self._refusal(key, f"a list of {length}, one for each token")
        return items

    def _refusal(self, key: str, wanted: str) -> StartupError:
        found = "missing" if self._get(key) is None else reprlib.repr(self._get(key))
        return StartupError(
            f"tokenizer.ggml.{key} in {self._model} is {found}, but must be {wanted}: "
            "use a newer conversion of the model, or its safetensors release"
        )
