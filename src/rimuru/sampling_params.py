"""Where a script that was written for vLLM looks for these."""

from rimuru.sampling import SamplingParams, StructuredOutputsParams

__all__ = ["SamplingParams", "StructuredOutputsParams"]
