"""`POST /infill`, as llama.cpp's server takes it from editors."""

from functools import partial
from typing import ClassVar

from pydantic import Field

from rimuru.server.protocols.infill_writer import InfillWriter
from rimuru.server.protocols.request import GenerationRequest, ServedModel
from rimuru.text.fields import Fields, Items
from rimuru.text.infill import Gap
from rimuru.text.line_limits import LineLimits

MAX_FILES = 4096


class ExtraFile(Fields):
    LABELS: ClassVar = ("time",)

    filename: str = ""
    text: str


class InfillRequest(GenerationRequest):
    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraFile] = Field([], max_length=MAX_FILES)
    prompt: str = ""
    n_indent: int = Field(0, ge=0)
    t_max_predict_ms: float = 0
    response_fields: Items[str] = Field([], max_length=256)

    def prepare(self, model: ServedModel, owner: str) -> InfillWriter:
        ceiling = self.ceiling(zero_allowed=True)  # editors send 0 to have the other files cached
        params = model.params(
            1 if ceiling == 0 else ceiling, **self.sampling(), structured_outputs=self.form()
        )
        files = [(each.filename, each.text) for each in self.input_extra]
        gap = Gap(self.input_prefix, self.input_suffix, self.prompt, files)
        prompt = model.prompter.infill(gap, "input_suffix", keep=self._keep(model))
        seconds = self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None
        reading = self._reading(model)._replace(
            prompt_only=ceiling == 0, new_line_limits=partial(LineLimits, self.n_indent, seconds)
        )
        generation = model.generation([prompt], model.prompter.ending_middle(params), reading)
        return InfillWriter(generation, model.name, self.response_fields)
