"""Tiny checkpoints with a draft head, and that head in transformers' own modules."""

import copy
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers import masking_utils
from transformers.modeling_layers import MtpLayer
from transformers.models.glm5_next import modeling_glm5_next

from tests.support.gguf_files import convert

_QWEN_NAMES = {
    "mtp_block": "layers.0",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "post_norm": "norm",
}
_GGUF_NAMES = {
    "post_norm": "shared_head_norm",
    "hyper_connection_mixer.hc_norm": "hc_head_norm",
    "hyper_connection_mixer.input_mix_weight_down": "hc_head_down",
    "hyper_connection_mixer.input_mix_weight_up": "hc_head_up",
}


def _indexed_mask(count, other):
    """For attention with an indexer. Newer versions of transformers take the count of tokens so far."""
    return torch.arange(count + 1)[None] if hasattr(masking_utils, "create_compression_mask") else other


class StreamsHead(torch.nn.Module):
    """Flash-Next's, which transformers lacks. As in vLLM, one norm spans all streams."""

    def __init__(self, model, norm):
        super().__init__()
        hidden, self.streams = model.config.hidden_size, model.config.hc_count
        self.enorm, self.hnorm = norm(hidden), norm(self.streams * hidden)
        self.fc_embedding, self.fc_hidden = (torch.nn.Linear(hidden, hidden, bias=False) for _ in range(2))
        config = copy.deepcopy(model.config)
        config.indexer_budget = 1024  # so it sees every token
        self.mtp_block = type(model.layers[-1])(config, len(model.layers) - 1)
        self.hyper_connection_mixer = copy.deepcopy(model.hyper_connection_mixer)

    def forward(self, embedded, states, **others):
        by_stream = self.fc_hidden(self.hnorm(states).unflatten(-1, (self.streams, -1)))
        joined = by_stream + self.fc_embedding(self.enorm(embedded))[..., None, :]
        mask = _indexed_mask(states.shape[1], others["attention_mask"])
        return self.mtp_block(joined.flatten(-2), **others | {"attention_mask": mask})


class OneStreamLayer(torch.nn.Module):
    """GLM-5.3-Flash's layer without its streams, as its head has it. It sees every token."""

    def __init__(self, config, number):
        super().__init__()
        config = copy.deepcopy(config)
        config.index_topk = 1024
        layer = modeling_glm5_next.Glm5NextTextDecoderLayer(config, number)
        for name in ("self_attn", "mlp", "input_layernorm", "post_attention_layernorm"):
            self.add_module(name, getattr(layer, name))

    def forward(self, x, **others):
        mask = _indexed_mask(x.shape[1], x[..., 0].isfinite())
        x = x + self.self_attn(self.input_layernorm(x), **others | {"attention_mask": mask})[0]
        return x + self.mlp(self.post_attention_layernorm(x))


class OracleHead:
    """Its layer has the weights of the model's last, in another order."""

    def __init__(self, oracle):
        self.oracle, self._model = oracle, oracle.get_decoder()
        model, draws = self._model, torch.Generator().manual_seed(1)
        last, self._mixer = model.layers[-1], getattr(model, "hyper_connection_mixer", None)
        if self._mixer is None:
            layer = OneStreamLayer if hasattr(last, "attn_hc") else type(last)
            self.module = MtpLayer(model.config, layer, type(model.norm), len(model.layers) - 1)
        else:
            self.module = StreamsHead(model, type(last.self_attn.q_norm))
        self.module.eval().requires_grad_(False)
        like = {f"mtp_block.{name}": values for name, values in last.state_dict().items()}
        for name, values in self.module.state_dict().items():
            if name in like:
                values.copy_(
                    like[name].flatten()[torch.randperm(values.numel(), generator=draws)].view_as(values)
                )
            elif values.ndim == 1:
                values.add_(torch.randn(values.shape, generator=draws), alpha=0.3)
            else:
                values.normal_(0, values.shape[1] ** -0.5, generator=draws)

    def drafts(self, tokens, count):
        """The tokens that it drafts after these, and the logits of the last."""
        model, read = self._model, []
        with (self._mixer or model.norm).register_forward_hook(
            lambda _, inputs, output: read.append(inputs[0] if self._mixer else output)
        ):
            model(torch.tensor([tokens[:-1]]))
        states, following = read[0], tokens[1:]
        for _ in range(count):
            out = self._run(model.embed_tokens(torch.tensor([following])), states)[:, -1:]
            logits = self.oracle.lm_head(self.module.hyper_connection_mixer(out) if self._mixer else out)[
                0, 0
            ]
            states, following = torch.cat((states, out), dim=1), [*following, int(logits.argmax())]
        return following[-count:], logits

    def tensors(self):
        """Under the family's names."""
        config, own = self._model.config, {}
        prefix = "model" if self._model is self.oracle.model else "model.language_model"
        layer = f"{prefix}.layers.{config.num_hidden_layers}"
        for name, values in self.module.state_dict().items():
            module, rest = name.split(".", 1)
            if config.model_type.startswith("qwen"):
                own[f"mtp.{_QWEN_NAMES.get(module, module)}.{rest}"] = values
            else:
                name = name.replace("mtp_block.", "").replace("post_norm", "shared_head.norm")
                own[f"{layer}.{name}"] = values
        if not config.model_type.startswith("qwen"):  # the releases repeat these
            own[f"{layer}.embed_tokens.weight"] = self._model.embed_tokens.weight.clone()
            own[f"{layer}.shared_head.head.weight"] = self.oracle.lm_head.weight.clone()
        return own

    def save(self, model_folder, folder, tensors=None):
        shutil.copytree(model_folder, folder)
        file = folder / "model.safetensors"
        save_file(load_file(file) | (tensors or self.tensors()), file, {"format": "pt"})
        return folder

    def write_gguf(self, model_folder, path):
        return self.as_gguf(model_folder).write(path)

    def as_gguf(self, model_folder):
        """As llama.cpp's converter has it: one more block, one projection, and the one added to gains."""
        file, count = convert(model_folder, self.oracle), self._model.config.num_hidden_layers
        swapped = copy.deepcopy(self.oracle)
        swapped.get_decoder().layers[-1] = self.module.mtp_block
        for name, values in convert(model_folder, swapped).tensors.items():
            if name.startswith(last := f"blk.{count - 1}."):
                file.tensors[name.replace(last, f"blk.{count}.")] = values
        own = {name[:-7]: each for name, each in self.module.state_dict().items() if "mtp_block" not in name}
        if self._mixer:
            own["eh_proj"] = torch.cat((own.pop("fc_embedding"), own.pop("fc_hidden")), dim=1)
        for name, values in own.items():
            added = values.ndim == 1 and self.oracle.config.model_type.startswith("qwen")
            file.tensors[f"blk.{count}.nextn.{_GGUF_NAMES.get(name, name)}.weight"] = (values + added).numpy()
        architecture = file.metadata["general.architecture"]
        file.metadata |= {f"{architecture}.block_count": count + 1, f"{architecture}.nextn_predict_layers": 1}
        if ratios := file.metadata.get(f"{architecture}.attention.compress_ratios"):
            ratios.append(ratios[-1])
        return file

    def _run(self, embedded, states):
        count, model = embedded.shape[1], self._model
        positions = torch.arange(count)[None]
        axes = positions.expand(3, 1, -1) if model.config.model_type.endswith("_text") else positions
        angles = model.rotary_emb(embedded, axes) if hasattr(model, "rotary_emb") else None
        mask = torch.full((count, count), torch.finfo().min).triu(1)[None, None]
        others = {"position_embeddings": angles, "attention_mask": mask, "past_key_values": None}
        return self.module(embedded, states, position_ids=positions, **others)
