"""Sets up the cost model for a model and a machine. Arithmetic only, so the planner does the same."""

import math
from dataclasses import replace
from statistics import harmonic_mean

from rimuru.config import EngineConfig
from rimuru.engine.sizing.budget import Needs
from rimuru.models.spec import ModelSpec
from rimuru.quant.formats import PLAIN, KernelSpeeds
from rimuru.scheduler.policy.costs import CostModel, ModelSizes, Rates
from rimuru.scheduler.policy.forecast import Forecast
from rimuru.scheduler.policy.governor import Governor


def make_governor(
    spec: ModelSpec, needs: Needs, config: EngineConfig, rates: Rates, on_gpu: bool
) -> Governor:
    """The model's constants are a GPU's, so without one it rations memory only where a target asks."""
    rations = config.memory_policy == "auto" and (on_gpu or config.target_tpot_ms is not None)
    forecast = Forecast(CostModel(_model_sizes(spec, needs, config), rates), needs.experts)
    return Governor(forecast, rations, config.target_tpot_ms, config.expert_loading)


def with_disk(rates: Rates, needs: Needs, pool_bytes: int, page_rate: float) -> Rates:
    """`page_rate` is the bytes a second at which experts reach one rank's RAM."""
    share = needs.disk_share(pool_bytes)
    return replace(rates, disk=page_rate / share) if share else rates


def _model_sizes(spec: ModelSpec, needs: Needs, config: EngineConfig) -> ModelSizes:
    geometry, stored = needs.geometry, spec.dense_bytes(needs.dtype)
    cost = spec.cost(needs.dtype)
    unread_bytes = cost.unread_values * spec.caches(needs.dtype, config.kv_cache_dtype).kv_value_bytes
    return ModelSizes(
        ranks=config.tensor_parallel_size,
        layers=spec.num_layers,
        hidden_size=spec.hidden_size,
        dense_bytes=sum(stored.values()) - (0 if spec.tied_head else stored["embedding"]),
        dense_weights=sum(
            math.prod(shape) for name, shape in spec.dense_shapes().items() if name.startswith("layers.")
        ),
        head_weights=spec.vocab_size * spec.hidden_size,
        kv_token_bytes=geometry.kv_bytes // geometry.kv_tokens - unread_bytes,
        attention_width=cost.attention_width,
        state_bytes=cost.state_traffic,
        recurrent_bytes=cost.recurrent_bytes,
        expert_layers=len(spec.expert_layers),
        shared_expert=any(block.shared for block in spec.moe_blocks.values()),
        top_k=spec.top_k,
        expert_bytes=needs.shares.total_bytes // max(needs.experts.total, 1),
        slot_bytes=needs.shares.slot_bytes,
        expert_weights=spec.weights_per_expert,
        expert_speeds=_expert_speeds(spec, needs.dtype),
        state_tokens=needs.state.most * needs.state.page_tokens,
    )


def _expert_speeds(spec: ModelSpec, dtype: str) -> KernelSpeeds:
    """Times add up, so each speed is a harmonic mean, in which a matrix weighs as much as its bytes."""
    matrices = [matrix for page in spec.page_layouts(dtype) for matrix in (page.gate_up, page.down)]
    sizes, speeds = [each.nbytes for each in matrices], [each.format.speeds for each in matrices]
    return (
        KernelSpeeds(*(harmonic_mean(each, sizes) for each in zip(*speeds, strict=True)))
        if sizes
        else PLAIN.speeds
    )
