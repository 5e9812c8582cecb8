"""Sets up the cost model for a model and a machine. Arithmetic only, so the planner does the same."""

import math

from rimuru.config import EngineConfig
from rimuru.engine.sizing.budget import Needs
from rimuru.models.spec import ModelSpec
from rimuru.scheduler.policy.costs import CostModel, ModelSizes, Rates
from rimuru.scheduler.policy.forecast import Forecast
from rimuru.scheduler.policy.governor import Governor


def make_governor(
    spec: ModelSpec, needs: Needs, config: EngineConfig, rates: Rates, on_gpu: bool
) -> Governor:
    """The model's constants are a GPU's, so without one it rations memory only where a target asks."""
    rations = config.memory_policy == "auto" and (on_gpu or config.target_tpot_ms is not None)
    forecast = Forecast(
        CostModel(_model_sizes(spec, needs, config.tensor_parallel_size), rates), needs.experts
    )
    return Governor(forecast, rations, config.target_tpot_ms)


def _model_sizes(spec: ModelSpec, needs: Needs, ranks: int) -> ModelSizes:
    geometry, stored = needs.geometry, spec.dense_bytes(needs.dtype)
    state = needs.recurrent_layers * sum(spec.state_bytes(needs.dtype))
    return ModelSizes(
        ranks=ranks,
        layers=spec.num_layers,
        hidden_size=spec.hidden_size,
        dense_bytes=sum(stored.values()) - (0 if spec.tied_head else stored["embedding"]),
        dense_weights=sum(
            math.prod(shape) for name, shape in spec.dense_shapes().items() if name.startswith("layers.")
        ),
        head_weights=spec.vocab_size * spec.hidden_size,
        kv_token_bytes=geometry.kv_bytes // geometry.kv_tokens,
        attention_width=len(spec.attention_layers) * spec.num_heads * spec.head_size,
        state_bytes=2 * state if spec.recurrent else state,  # a window is only read
        recurrent_bytes=needs.recurrent_layers * spec.recurrent.ssm_bytes if spec.recurrent else 0,
        expert_layers=len(spec.expert_layers),
        shared_expert=spec.shared_width > 0,
        top_k=spec.top_k,
        expert_bytes=spec.page_layout(needs.dtype).nbytes,
        expert_weights=spec.weights_per_expert,
        expert_code=spec.expert_format.code,
    )
