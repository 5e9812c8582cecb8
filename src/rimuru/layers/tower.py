"""Runs a vision tower whose weights stay in RAM. A block crosses the bus while the one before it runs.

All that grows with the image lies in a workspace that the caller lends. Torch allocates only the results for
one slice of patches, whose size is fixed. Patches are ordered by token, and row by row within a token.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from rimuru.blocks.tower import SLICE_PATCHES, GemmaTower, QwenTower, Tower, TowerStage, aligned
from rimuru.images import PromptImage
from rimuru.kernels.backend import Kernels
from rimuru.kernels.operands import Norm, Rotary, Tokens
from rimuru.kernels.streams import SideStream, upload

StageWeights = dict[str, Tensor]

# Torch's plain attention holds all scores at once, and cuDNN's compiles again for each size of image.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class TowerRunner(ABC):
    def __init__(
        self, tower: Tower, weights: Tensor, dtype: str, kernels: Kernels, device: torch.device
    ) -> None:
        """`weights` is bytes on the host, for `load` to fill."""
        self.tower, self.dtype, self._kernels = tower, dtype, kernels
        self._copy_stream = SideStream(device)
        self._stages = list(zip(tower.stages, weights.split(tower.stage_bytes(dtype)), strict=True))

    def load(self, read: Callable[[Mapping[str, Tensor]], None]) -> None:
        """`read` fills tensors, which have transformers' names and shapes."""
        targets: dict[str, Tensor] = {}
        for stage, stored in self._stages:
            for weight, view in zip(stage.values(), self._views(stage, stored).values(), strict=True):
                targets.update(zip(weight.stored, view.split(weight.shape[0]), strict=True))
        read(targets)

    def encode(self, image: PromptImage, workspace: Tensor) -> Tensor:
        """[token, hidden], on the host. `workspace` has the image's `working_bytes`."""
        tower, dtype, per_token = self.tower, getattr(torch, self.dtype), self.tower.merge**2
        sizes, count = tower.buffers(image.tokens, self.dtype), image.tokens * per_token
        buffers = dict(zip(sizes, workspace.split(list(sizes.values())), strict=True))

        def take(name: str, dtype: torch.dtype, *shape: int) -> Tensor:
            return buffers[name].view(dtype)[: int(np.prod(shape))].view(shape)

        def bring(number: int, half: int = 0) -> StageWeights:
            stage, stored = self._stages[number]
            room = buffers["weights"][half * len(stored) :][: len(stored)]
            return self._views(stage, room.copy_(stored, non_blocking=True))

        residual, angles = (
            take("residual", dtype, count, tower.width),
            take("angles", torch.float32, count, tower.head_size),
        )
        patches = take("patches", torch.uint8, count, tower.patch_size, tower.patch_size, 3)
        self._cut(image, take("pixels", torch.uint8, len(image.pixels)), patches)
        self._begin(bring(0), image, patches, residual, angles)
        numbers = torch.arange(count, out=take("numbers", torch.int32, count))
        qkv = take("qkv", dtype, count, 3 * tower.heads, tower.head_size)
        inner = take("mlp", dtype, min(count, SLICE_PATCHES), tower.stages[1]["mlp_in"].rows)
        following = bring(1)
        with sdpa_kernel(_ATTENTION):
            for number in range(1, tower.depth + 1):
                own = following
                if number < tower.depth:
                    with self._copy_stream.fork():
                        following = bring(number + 1, half=number % 2)
                self._block(own, residual, qkv, inner, angles, numbers)
                self._copy_stream.join()
        out, own = torch.empty(image.tokens, tower.out_width, dtype=dtype, device="cpu"), bring(-1)
        by_token, step = residual.view(image.tokens, per_token, -1), SLICE_PATCHES // per_token
        for x, rows in zip(by_token.split(step), out.split(step), strict=True):
            rows.copy_(self._merge(own, x))
        return out

    def _views(self, stage: TowerStage, stored: Tensor) -> StageWeights:
        views, start = {}, 0
        for name, weight in stage.items():
            size, dtype = weight.nbytes(self.dtype), getattr(torch, weight.dtype(self.dtype))
            views[name] = stored[start : start + size].view(dtype).view(weight.rows, *weight.shape[1:])
            start += aligned(size)
        return views

    def _cut(self, image: PromptImage, pixels: Tensor, patches: Tensor) -> None:
        merge, side = self.tower.merge, self.tower.patch_size
        pixels.copy_(torch.from_numpy(np.frombuffer(image.pixels, np.uint8).copy()))
        tiles = pixels.view(image.rows, merge, side, image.columns, merge, 3 * side).permute(0, 3, 1, 4, 2, 5)
        patches.view(tiles.shape).copy_(tiles)

    def _begin(
        self, own: StageWeights, image: PromptImage, patches: Tensor, residual: Tensor, angles: Tensor
    ) -> None:
        """Embeds the patches, and fills their table for `Rotary`. Half of the pairs follow each axis."""
        tower, device, merge = self.tower, residual.device, self.tower.merge
        row, column, down, across = np.indices((image.rows, image.columns, merge, merge)).reshape(4, -1)
        places = np.column_stack((row * merge + down, column * merge + across))
        sides = np.array((image.rows, image.columns)) * merge
        pairs = np.arange(0, tower.head_size // 2, 2) / (tower.head_size // 2)
        frequencies, mean, deviation = (
            upload(np.array(each, np.float32), device)
            for each in (tower.theta**-pairs, tower.mean, tower.deviation)
        )
        for first in range(0, len(places), SLICE_PATCHES):
            rows = slice(first, first + SLICE_PATCHES)
            values = patches[rows].float().div_(255).sub_(mean).div_(deviation).to(residual.dtype)
            self._embed(own, values, places[rows], sides, residual[rows])
            turns = (
                upload(self._axes(places[rows]).astype(np.float32), device)[..., None] * frequencies
            ).flatten(1)
            torch.cat((turns.cos(), turns.sin()), dim=1, out=angles[rows])

    def _block(
        self, own: StageWeights, residual: Tensor, qkv: Tensor, inner: Tensor, angles: Tensor, numbers: Tensor
    ) -> None:
        slices = list(zip(residual.split(SLICE_PATCHES), qkv.split(SLICE_PATCHES), strict=True))
        for x, projected in slices:
            self._project(own, x, projected.flatten(1))
        heads, (rotary, scale) = self.tower.heads, self._attention(own, angles)
        self._kernels.rope(qkv, Tokens(numbers, numbers, numbers, numbers), rotary, heads)
        _, keys, values = qkv.transpose(0, 1)[None].split(heads, dim=1)
        for x, projected in slices:
            queries = projected[:, :heads].transpose(0, 1)[None]
            attended = F.scaled_dot_product_attention(queries, keys, values, scale=scale)
            self._finish_block(own, x, attended[0].transpose(0, 1).flatten(1), inner[: len(x)])

    def _axes(self, places: np.ndarray) -> np.ndarray:
        """Rows and columns, in the order in which RoPE's pairs follow them."""
        return places

    @abstractmethod
    def _embed(
        self, own: StageWeights, values: Tensor, places: np.ndarray, sides: np.ndarray, out: Tensor
    ) -> None:
        """`values` are [patch, row, column, colour], and `places` their rows and columns within `sides`."""

    @abstractmethod
    def _project(self, own: StageWeights, x: Tensor, out: Tensor) -> None:
        """To queries, keys and values."""

    @abstractmethod
    def _attention(self, own: StageWeights, angles: Tensor) -> tuple[Rotary, float]:
        """What is done to heads, and the scale of their scores."""

    @abstractmethod
    def _finish_block(self, own: StageWeights, x: Tensor, attended: Tensor, inner: Tensor) -> None:
        """Adds attention's output and the MLP's to `x`."""

    @abstractmethod
    def _merge(self, own: StageWeights, x: Tensor) -> Tensor:
        """From [token, patch, width] to [token, hidden]."""


class QwenRunner(TowerRunner):
    tower: QwenTower

    def _embed(
        self, own: StageWeights, values: Tensor, places: np.ndarray, sides: np.ndarray, out: Tensor
    ) -> None:
        """The learned grid of positions is stretched over the image, and read between its points."""
        frames = values.permute(0, 3, 1, 2)[:, :, None].expand(-1, -1, self.tower.frames, -1, -1)
        torch.addmm(own["patch_bias"], frames.flatten(1), own["patch"].flatten(1).T, out=out)
        last = self.tower.positions - 1
        within, below = np.modf(places * last / np.maximum(sides - 1, 1))
        rows, columns = np.minimum(np.stack((below, below + 1), -1), last).astype(np.int64).transpose(1, 0, 2)
        down, across = np.stack((1 - within, within), -1).astype(np.float32).transpose(1, 0, 2)
        corners = upload((rows[:, :, None] * (last + 1) + columns[:, None]).reshape(-1, 4), out.device)
        shares = upload((down[:, :, None] * across[:, None]).reshape(-1, 4), out.device)
        out += F.embedding_bag(corners, own["positions"], mode="sum", per_sample_weights=shares).to(out.dtype)

    def _project(self, own: StageWeights, x: Tensor, out: Tensor) -> None:
        torch.addmm(own["qkv_bias"], self._norm(own, "attention_norm", x), own["qkv"].T, out=out)

    def _attention(self, own: StageWeights, angles: Tensor) -> tuple[Rotary, float]:
        return Rotary(angles, None, None), self.tower.head_size**-0.5

    def _finish_block(self, own: StageWeights, x: Tensor, attended: Tensor, inner: Tensor) -> None:
        x += F.linear(attended, own["attention_out"], own["attention_out_bias"])
        torch.addmm(own["mlp_in_bias"], self._norm(own, "mlp_norm", x), own["mlp_in"].T, out=inner)
        x += F.linear(torch.ops.aten.gelu_(inner, approximate="tanh"), own["mlp_out"], own["mlp_out_bias"])

    def _merge(self, own: StageWeights, x: Tensor) -> Tensor:
        inner = F.linear(self._norm(own, "norm", x).flatten(1), own["mlp_in"], own["mlp_in_bias"])
        return F.linear(F.gelu(inner), own["mlp_out"], own["mlp_out_bias"])

    def _norm(self, own: StageWeights, name: str, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], own[name], own[f"{name}_bias"], self.tower.eps)


class GemmaRunner(TowerRunner):
    tower: GemmaTower

    def load(self, read: Callable[[Mapping[str, Tensor]], None]) -> None:
        """Gemma rotates each half of a head on its own, so its middle quarters change places.

        Pairs then lie half a head apart, as the kernel has them. The scores do not depend on the order.
        """
        super().load(read)
        heads, quarter = self.tower.heads, self.tower.head_size // 4
        for stage, stored in self._stages[1:-1]:
            own = self._views(stage, stored)
            queries_and_keys = own["qkv"].view(3 * heads, 2, 2, -1)[: 2 * heads]
            for rows in (
                queries_and_keys,
                *(own[name].view(1, 2, 2, quarter) for name in ("q_norm", "k_norm")),
            ):
                rows.copy_(rows.transpose(1, 2).clone())

    def _axes(self, places: np.ndarray) -> np.ndarray:
        return places[:, ::-1]

    def _embed(
        self, own: StageWeights, values: Tensor, places: np.ndarray, sides: np.ndarray, out: Tensor
    ) -> None:
        torch.mm(values.flatten(1), own["patch"].T, out=out)
        rows, columns = upload(places, out.device).T
        out += own["positions"][0, columns].add_(own["positions"][1, rows])

    def _project(self, own: StageWeights, x: Tensor, out: Tensor) -> None:
        torch.mm(self._norm(x, own["attention_norm"]), own["qkv"].T, out=out)

    def _attention(self, own: StageWeights, angles: Tensor) -> tuple[Rotary, float]:
        q_norm, k_norm = (Norm(own[name], self.tower.eps) for name in ("q_norm", "k_norm"))
        return Rotary(angles, q_norm, k_norm, v_norm=True), 1.0

    def _finish_block(self, own: StageWeights, x: Tensor, attended: Tensor, inner: Tensor) -> None:
        x += self._norm(F.linear(attended, own["attention_out"]), own["attention_output_norm"])
        gate, up = torch.mm(self._norm(x, own["mlp_norm"]), own["mlp_in"].T, out=inner).chunk(2, dim=1)
        activated = torch.ops.aten.gelu_(gate, approximate="tanh").mul_(up)
        x += self._norm(F.linear(activated, own["mlp_out"]), own["mlp_output_norm"])

    def _merge(self, own: StageWeights, x: Tensor) -> Tensor:
        """The scaled mean may pass float16's range until it is standardised."""
        pooled = x.mean(1).float() * self.tower.width**0.5
        if self.tower.standardises:
            pooled = (pooled - own["bias"]) * own["scale"]
        return F.linear(self._norm(pooled, None).to(x.dtype), own["project"])

    def _norm(self, x: Tensor, gain: Tensor | None) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], gain, self.tower.eps)


TOWER_RUNNERS: dict[type[Tower], type[TowerRunner]] = {QwenTower: QwenRunner, GemmaTower: GemmaRunner}
