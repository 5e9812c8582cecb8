"""The profile that an engine starts from, and the one that it learns."""

import logging
import os
import time
from pathlib import Path

import torch

from rimuru.checkpoint.source import ModelSource, Weights
from rimuru.config import EngineConfig
from rimuru.errors import StartupError
from rimuru.experts.profiles.file import read_profile, read_replaceable, write_profile
from rimuru.experts.profiles.profile import ROUTER_SAMPLES, Profile, ProfiledModel
from rimuru.experts.profiles.uses import UseCounter

logger = logging.getLogger(__name__)

SAVE_SECONDS = 300
MAX_INHERITED_TOKENS = 1_000_000  # what a loaded profile weighs at most, so that new traffic can outweigh it


def identify(source: ModelSource, weights: Weights) -> ProfiledModel:
    """Samples the routers times the gain of the norm before them, since AWQ moves scales between the two."""
    spec, sample, quantised = source.spec().without_draft_head(), [], False
    router = torch.empty(spec.num_experts, spec.hidden_size)
    last = len(spec.expert_layers) * router.numel() - 1
    places = [divmod(i * last // (ROUTER_SAMPLES - 1), router.numel()) for i in range(ROUTER_SAMPLES)]
    for number, layer in enumerate(spec.expert_layers):
        weights.read_dense(f"layers.{layer}.router", router)
        norm = f"layers.{layer}.mlp_norm"
        weights.read_dense(norm, gains := torch.empty(spec.weights[norm].shape))
        gain = gains[: spec.hidden_size]  # the first stream's, where there are several
        quantised |= bool(weights.dense_parts(f"layers.{layer}.router", "float32"))
        sample += (router * gain).flatten()[[place for owner, place in places if owner == number]].tolist()
    return ProfiledModel(
        name=source.name,
        layers=len(spec.expert_layers),
        experts_per_layer=spec.num_experts,
        experts_per_token=spec.top_k,
        router_sample=tuple(float(f"{value:.4g}") for value in sample),
        routers_quantised=quantised,
    )


class Profiles:
    """Making one checks all that can be checked without weights.

    With `recording`, every token counts, the profile starts afresh, and the caller saves it once it is whole.
    """

    def __init__(self, source: ModelSource, config: EngineConfig, recording: bool = False) -> None:
        self._source, self.recording = source, recording
        self._path, self._target = (
            None if name is None else Path(os.path.expanduser(name))
            for name in (config.expert_profile, config.save_expert_profile)
        )
        if (recording or self._path or self._target) and not source.spec().expert_layers:
            raise StartupError(
                f"{source.name} has no experts, and so no expert profile: leave out --expert-profile and "
                "--save-expert-profile"
            )
        self._saved = None if self._target is None else read_replaceable(self._target)
        self.loaded = self._load()
        shape = len((spec := source.spec().without_draft_head()).expert_layers), spec.num_experts, spec.top_k
        for path, profile in self._files():
            if profile.model.shape != shape:
                words = "{} layers of {} experts with {} for each token"
                difference = f"it has {words.format(*profile.model.shape)}, not {words.format(*shape)}"
                raise self._foreign(path, profile, difference)
        self._experts = spec.total_experts
        self.counter: UseCounter | None = None  # the runner's, if the engine `learns`
        self._saved_at = time.monotonic()

    @property
    def learns(self) -> bool:
        return self.recording or self._target is not None

    def initial(self) -> Profile | None:
        """For the cache. A file has only the model's own layers, so it serves with or without a head."""
        return self.loaded and self.loaded.with_layers(len(self._source.spec().expert_layers))

    def check_weights(self, weights: Weights) -> None:
        if self.loaded is None and not self.learns:
            return
        self._model = identify(self._source, weights)
        for path, profile in self._files():
            if not self._model.has_routers_of(profile.model):
                raise self._foreign(path, profile, "its routers have other weights")
        if (loaded := self.loaded) is not None:
            logger.info(
                "Expert profile: %s, from %d tokens of %.200r", self._path, loaded.tokens, loaded.model.name
            )

    def learnt(self) -> Profile | None:
        """`None` until a token has been routed. Waits for the queued steps."""
        if self.counter is None or not (uses := self.counter.read()[: self._experts]).any():
            return None
        # A saved profile has counted in the loaded one already, if an earlier run had both.
        if not self.recording and (history := self._saved or self.loaded) is not None:
            uses += history.probabilities * min(history.tokens, MAX_INHERITED_TOKENS)
        return Profile.from_uses(self._model, uses)

    def save_if_due(self) -> None:
        if self._target is not None and time.monotonic() - self._saved_at >= SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        """A full disk must not end the requests that are running."""
        self._saved_at = time.monotonic()
        if self._target is not None and not self.recording and (profile := self.learnt()) is not None:
            try:
                write_profile(self._target, profile)
            except StartupError as error:
                logger.warning("The expert profile was not saved: %s", error)

    def _load(self) -> Profile | None:
        if (path := self._path) is None:
            return None
        is_target = self._target is not None and os.path.realpath(path) == os.path.realpath(self._target)
        if not is_target:
            return read_profile(path)
        if self._saved is None:
            logger.info("Starting without an expert profile, since none has been saved to %s yet", path)
        return self._saved

    def _files(self) -> list[tuple[Path, Profile]]:
        pairs = (self._path, self.loaded), (self._target, self._saved)
        return [(path, profile) for path, profile in pairs if path is not None and profile is not None]

    def _foreign(self, path: Path, profile: Profile, difference: str) -> StartupError:
        remedy = "Save to another file, or remove this one"
        if path == self._path:
            remedy = f"Record one of {self._source.name} with `rimuru profile`, or drop --expert-profile"
        return StartupError(
            f"{path} is a profile of another model, {profile.model.name[:200]!r}: {difference}. {remedy}"
        )
