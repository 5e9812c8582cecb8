"""Compiles every kernel configuration for a compute capability, with no GPU, and prints their shared memory.

It is a program of its own because a process that has loaded the interpreter cannot compile.
"""

import json
import sys
from unittest import mock

import torch
import triton
import triton.language as tl
from fla.ops.gated_delta_rule import chunk_fwd
from fla.ops.kda import chunk_intra
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from rimuru.kernels import operands as o
from rimuru.kernels import recurrent_operands as r
from rimuru.kernels.backend import load_kernels
from rimuru.kernels.compressed_operands import Compression, Entries, Ring
from rimuru.kernels.gpu.tiles import expert_tile, linear_tile, quantised_expert_tile
from rimuru.kernels.index_operands import KeyGates, SelectedTokens
from rimuru.kernels.latent_operands import Absorbed, Expanded, Tails
from rimuru.kernels.matrices import Matrix
from rimuru.kernels.native import Mailbox
from rimuru.kernels.ngram_operands import Hashing, NgramNorms, RowMailbox
from rimuru.kernels.reference.nucleus import Draws
from rimuru.kernels.scratch import Scratch
from rimuru.kernels.stream_operands import Mixer
from rimuru.quant.codecs.blocks import Q8_0
from rimuru.quant.codecs.grids import IQ3_S
from rimuru.quant.codecs.integer import Int4
from rimuru.quant.codecs.lossless import Bf12
from rimuru.quant.codecs.minifloat import Fp4, Fp8
from rimuru.quant.formats import GELU, RELU2, Activation, ExpertFormats, MatrixLayout, PageLayout

HIDDEN, WIDTH, EXPERTS, TOP_K = 2048, 768, 128, 8
KERNELS, SCRATCH = load_kernels("gpu"), Scratch(torch.device("cpu"))
INTS, FLOATS, LONGS = (
    torch.empty(EXPERTS, dtype=dtype) for dtype in (torch.int32, torch.float32, torch.int64)
)


def routing(tokens):
    return o.Routing(INTS.new_empty(tokens, TOP_K), FLOATS, INTS, INTS.new_empty(EXPERTS, 8192))


def launch_tiled(dtype):
    values = torch.empty(1, dtype=dtype)
    for size in (64, 128, 256):
        query, kv = values.new_empty(4, 32, size), o.KVLayer(values, 16, 2, size)
        KERNELS.attend(query, o.Sequences(INTS, INTS[:2], INTS, INTS, 1), kv, 1.0, query, SCRATCH)
    by_tiles = {expert_tile((1 << power) * TOP_K / EXPERTS, dtype): 1 << power for power in range(14)}
    for tokens in by_tiles.values():
        x, outputs = values.new_empty(tokens, HIDDEN), values.new_empty(tokens * TOP_K, HIDDEN)
        pages = o.ExpertPages(values, PageLayout(HIDDEN, WIDTH, str(dtype).removeprefix("torch.")))
        KERNELS.expert_mlp(
            x, routing(tokens), o.Placement(INTS, INTS), (o.Lane.FETCH,), pages, outputs, SCRATCH
        )


def launch_quantised(dtype):
    """Shared memory follows a tile's bytes, so 8-bit codes take every tile and 4-bit ones only one."""
    name, values = str(dtype).removeprefix("torch."), torch.empty(1, dtype=dtype)
    widest, counts = MatrixLayout(Q8_0(), HIDDEN, 2 * HIDDEN, name), [1 << power for power in range(14)]
    by_tiles = {quantised_expert_tile(tokens * TOP_K / EXPERTS, dtype, widest): tokens for tokens in counts}
    cases = [(tokens, Fp8(128)) for tokens in by_tiles.values()]
    cases += [(tokens, Bf12()) for tokens in (1, 4, 256, 1024, 8192)]
    for tokens, format in [*cases, (1, Int4(128, True, True)), (1, Fp4(32)), (1, Q8_0()), (512, IQ3_S())]:
        x, outputs = values.new_empty(tokens, HIDDEN), values.new_empty(tokens * TOP_K, HIDDEN)
        pages = o.ExpertPages(values, PageLayout(HIDDEN, WIDTH, name, ExpertFormats(format, format)))
        KERNELS.expert_mlp(
            x, routing(tokens), o.Placement(INTS, INTS), (o.Lane.FETCH,), pages, outputs, SCRATCH
        )
    pages = o.ExpertPages(values, PageLayout(2688, 1856, name, activation=RELU2))
    KERNELS.expert_mlp(x, routing(tokens), o.Placement(INTS, INTS), (o.Lane.FETCH,), pages, outputs, SCRATCH)
    KERNELS.quantised_rows(INTS, LONGS, Matrix.empty(MatrixLayout(Int4(128, True, True), 8, HIDDEN, name)), x)
    for tokens in {linear_tile(tokens, dtype, widest): tokens for tokens in counts}.values():
        x, out = values.new_empty(tokens, widest.columns), values.new_empty(tokens, widest.rows)
        with mock.patch.object(torch, "mm"):
            KERNELS.quantised_linear(x, Matrix.empty(widest), None, out, SCRATCH)


def launch_gpt_oss_attention(dtype):
    """With FP8 pages."""
    qkv, state = torch.empty(4, 80, 64, dtype=dtype), r.StateLayer(INTS.view(torch.uint8), 0, 1, 256, 256)
    kv = o.KVLayer(state.pool, 16, 8, 64)
    KERNELS.rope_and_store(
        qkv, o.Tokens(INTS, INTS, INTS, FLOATS), o.Rotary(torch.empty(2, 64), None, None, FLOATS), kv
    )
    KERNELS.attend(qkv[:, :64], o.Sequences(INTS, INTS[:2], INTS, INTS, 1), kv, 1.0, qkv, SCRATCH, FLOATS)
    for packing in (None, r.Packing(INTS, INTS, INTS, INTS)):
        round_ = r.Round(INTS.view(2, -1), 2, packing)
        KERNELS.attend_in_window(qkv, round_, o.Window(128, 1.0, FLOATS), state, qkv[:, :64], SCRATCH)


def launch_gemma_attention(dtype):
    state = r.StateLayer(INTS.view(torch.uint8), 0, 1, 256, 256)
    qkv = torch.empty(4, 32, 256, dtype=dtype)
    for packing in (None, r.Packing(INTS, INTS, INTS, INTS)):
        round_ = r.Round(INTS.view(2, -1), 2, packing)
        KERNELS.attend_in_window(
            qkv, round_, o.Window(1024, 1.0, None, 16, INTS), state, qkv[:, :16], SCRATCH
        )
    norm = o.Norm(FLOATS, 1e-6)
    rotary = o.Rotary(torch.empty(64), norm, norm, v_norm=True, spread=True)
    KERNELS.rope(qkv, o.Tokens(INTS, INTS, INTS, FLOATS), rotary, 8)
    query = qkv.view(4, 16, 512)
    sequences, kv = o.Sequences(INTS, INTS[:2], INTS, INTS, 1), o.KVLayer(qkv, 16, 2, 512)
    KERNELS.attend(query, sequences, kv, 1.0, query, SCRATCH)


def launch_recurrent(dtype):
    """At the widths of Qwen3.5-35B and of granite-4.0-h-tiny."""
    state = r.StateLayer(INTS.view(torch.uint8), 0, 1, 256, 256)
    segments, packing = INTS.view(2, -1), r.Packing(INTS, INTS, INTS, INTS)
    for key_heads, heads, size, skip in ((16, 32, 128, None), (1, 48, 64, FLOATS)):
        conv = torch.empty(4, 256 * key_heads + heads * size, dtype=dtype)
        bias, norm = (None, size) if skip is None else (conv, heads * size)
        layer = r.Recurrence(
            skip is None,
            key_heads,
            heads,
            128,
            size,
            conv,
            bias,
            FLOATS,
            FLOATS,
            skip,
            o.Norm(torch.empty(norm), 1e-6),
        )
        projected, out = conv.new_empty(2, layer.step_column + 2 * heads), conv.new_empty(512, heads, size)
        mixed = r.Heads(out, out, out)
        for round_ in (r.Round(segments, 2), r.Round(segments, 512, packing)):
            KERNELS.convolve(projected, round_, layer, state, mixed)
            KERNELS.recur(projected, mixed, round_, layer, state, out, SCRATCH)
            KERNELS.gate_and_norm(projected, out, out, round_, layer, out.flatten(1))
    KERNELS.gate_and_norm(
        projected, out, out, round_, layer, out.flatten(1), FLOATS
    )  # as one of several ranks


def launch_flash_next(dtype):
    """At its own widths."""
    streams, norm = torch.empty(128, 4, 2560, dtype=dtype), o.Norm(FLOATS, 1e-6)
    x, state = streams[:, 0], r.StateLayer(INTS.view(torch.uint8), 0, 1, 256, 256)
    tokens, sequences = o.Tokens(INTS, INTS, INTS, FLOATS), o.Sequences(INTS, INTS[:2], INTS, INTS, 1)
    index, selection = o.KVLayer(x, 4, 1, 128), SelectedTokens(INTS.new_empty(4, 513), INTS, 4)
    for rows in (1, 128):
        KERNELS.read_streams(streams[:rows], x[:, :320], x, x)
    KERNELS.select_entries(streams[:4, :, :128], tokens, sequences, index, 65536, selection, SCRATCH)
    query = x[:4].new_empty(4, 24, 256)
    KERNELS.attend_selected(query, sequences, selection, o.KVLayer(x, 16, 2, 256), 1.0, query, SCRATCH)
    KERNELS.write_streams(x, x, streams, norm, streams)
    KERNELS.gate_ngrams(streams, NgramNorms(norm, norm, norm), streams)
    mailbox = RowMailbox(INTS, INTS, LONGS.view(-1, 16), x, INTS)
    KERNELS.request_rows(INTS, mailbox)
    KERNELS.await_rows(mailbox, 1.0, LONGS)
    KERNELS.take_rows(mailbox, x)
    round_ = r.Round(INTS.view(2, -1), 2, r.Packing(INTS, INTS, INTS, INTS))
    tokens, rotary = tokens._replace(mrope=o.Mrope(INTS, 11, 10)), o.Rotary(torch.empty(2, 64), norm, norm)
    KERNELS.pool_keys(x, tokens, round_, rotary, 4, state, index)
    KERNELS.rope(query, tokens, rotary, 2)
    KERNELS.hash_ngrams(INTS, LONGS, round_, Hashing(LONGS[:3], LONGS, LONGS, 248_044), state, mailbox.ids)
    KERNELS.convolve_ngrams(x, round_, streams.flatten(1)[:4], 3, state, x)


def launch_latents(dtype):
    """At the widths of GLM-4.7-Flash, whose keys and values are the widest."""
    query, latents = torch.empty(4, 20, 256, dtype=dtype), torch.empty(4, 20, 512, dtype=dtype)
    tokens, sequences = o.Tokens(INTS, INTS, INTS, FLOATS), o.Sequences(INTS, INTS[:2], INTS, INTS, 1)
    tails, kv, norm = Tails(torch.empty(2, 64), True), o.KVLayer(query, 16, 1, 576), o.Norm(FLOATS, 1e-6)
    entries = query.new_empty(4, 576)
    KERNELS.store_latents(query.new_empty(4, 1344), tokens, norm, norm, tails, kv, query)
    KERNELS.gather_latents(sequences, 0, 0, kv, entries)
    KERNELS.multiply_heads(latents, query.new_empty(20, 256, 512).mT, query)
    absorbed = Absorbed(0, latents, query[..., 192:])
    for pages in (kv, kv._replace(values=INTS.view(torch.uint8))):
        KERNELS.attend_latents(absorbed, tokens, sequences, None, tails, pages, 1.0, latents, SCRATCH)
    run = Expanded(0, query[..., :192], entries[:, 512:], query)
    KERNELS.attend_expanded(query, 0, run, tails, 1.0, query, FLOATS)


def launch_deepseek_v4(dtype):
    """At its own widths."""
    streams, norm = torch.empty(512, 4, 4096, dtype=dtype), o.Norm(FLOATS, 1e-6)
    x, mixer = streams[:, 0], Mixer(FLOATS.new_empty(24, 1), FLOATS, FLOATS, 20, 1e-6)
    for rows in (1, 512):
        KERNELS.mix_streams(x, FLOATS, streams[:rows], mixer, norm, x, SCRATCH)
    tokens, sequences = o.Tokens(INTS, INTS, INTS, FLOATS), o.Sequences(INTS, INTS[:2], INTS, INTS, 1)
    query, ring, cache = x.new_empty(4, 64, 512), Ring(x, 0, 134, 512), o.KVLayer(x, 32, 1, 512)
    entries = Entries(cache, 4, SelectedTokens(INTS.new_empty(4, 513), INTS, 4))
    rounded = entries._replace(cache=cache._replace(values=INTS.view(torch.uint8)))
    prompt = r.Packing(INTS, INTS, INTS, INTS)
    for packing, own in ((None, entries), (prompt, entries), (prompt, rounded)):
        round_, window = r.Round(INTS.view(2, -1), 2, packing), o.Window(128, 1.0, FLOATS)
        KERNELS.attend_compressed(query, x, tokens, sequences, round_, window, ring, own, SCRATCH)
    KERNELS.compress(
        x, tokens, round_, ring, Compression(FLOATS.new_empty(4, 1024), norm, FLOATS[:32]), cache
    )
    KERNELS.remember(x, round_, ring)
    KERNELS.norm_and_rotate(query, 1e-6, None, FLOATS[:32], INTS, query)
    index = cache._replace(head_size=128)
    KERNELS.select_entries(query[:, :, :128], tokens, sequences, index, 65536, entries.selection, SCRATCH, x)
    KERNELS.score_listed(FLOATS.new_empty(2, 256), INTS, LONGS, FLOATS.new_empty(2, 6))
    matrix = Matrix(
        MatrixLayout(Fp8(128), 4096, 4096, str(dtype).removeprefix("torch.")), INTS.view(torch.uint8)
    )
    KERNELS.grouped_linear(streams, matrix, streams[:, :, :1024], SCRATCH)


def launch_glm5(dtype):
    """At its own widths."""
    state, norm = r.StateLayer(INTS.view(torch.uint8), 0, 1, 256, 256), o.Norm(FLOATS, 1e-6)
    conv, out = torch.empty(4, 3 * 8192, dtype=dtype), torch.empty(512, 64, 128, dtype=dtype)
    layer = r.Recurrence(True, 64, 64, 128, 128, conv, None, FLOATS, FLOATS, None, norm, decay_floor=-5.0)
    projected, segments = conv.new_empty(2, layer.step_column + 8192), INTS.view(2, -1)
    tokens, gates = o.Tokens(INTS, INTS, INTS, FLOATS), KeyGates(norm, FLOATS, torch.empty(4, 128))
    for round_ in (r.Round(segments, 2), r.Round(segments, 512, r.Packing(INTS, INTS, INTS, INTS))):
        KERNELS.recur(projected, r.Heads(out, out, out), round_, layer, state, out, SCRATCH)
    KERNELS.pool_gated_keys(projected, tokens, round_, gates, state, o.KVLayer(conv, 4, 1, 128))
    latents, selection = conv.new_empty(4, 64, 512), SelectedTokens(INTS.new_empty(4, 513), INTS, 4)
    KERNELS.attend_latents(
        Absorbed(0, latents, latents[..., :0]), tokens, o.Sequences(INTS, INTS[:2], INTS, INTS, 1), selection,
        Tails(torch.empty(2, 0), False), o.KVLayer(conv, 16, 1, 512), 1.0, latents, SCRATCH,
    )  # fmt: skip


def launch_dense(dtype):
    weight = torch.empty(2 * HIDDEN, HIDDEN, dtype=dtype)
    for tokens in (1, 32):
        x = weight.new_empty(tokens, HIDDEN)
        KERNELS.linear(x, weight, None, x.new_empty(tokens, len(weight)), SCRATCH)
    KERNELS.draw_from_nucleus(weight.view(32, -1), Draws(FLOATS, FLOATS, LONGS))


def launch_the_rest(dtype):
    x = torch.empty(2, HIDDEN, dtype=dtype)
    residual, norm, placement = o.Residual(x, x, 1.0), o.Norm(FLOATS, 1e-6), o.Placement(INTS, INTS)
    KERNELS.embed(INTS, LONGS, x, 1.0, residual, norm)
    KERNELS.add_norm(x, residual, norm)
    for size, rotated in ((128, 128), (256, 64), (128, 0)):
        tokens, rotary = o.Tokens(INTS, INTS, INTS, FLOATS), o.Rotary(torch.empty(2, rotated), norm, norm)
        KERNELS.rope_and_store(x.view(2, -1, size), tokens, rotary, o.KVLayer(x, 16, 2, size))
    KERNELS.sigmoid_gate(x, x)
    with mock.patch.object(torch.Tensor, "gather"):  # nothing has run to fill its indices
        KERNELS.top_k(x, 20)
    for activation in (GELU, RELU2, Activation("clamped_silu", 10.0)):
        KERNELS.activate(x, activation, x[:, :512], x, x)
    KERNELS.branch_norms(x, norm, FLOATS, x)
    KERNELS.add_normed(x, o.Sandwich(norm, (FLOATS, FLOATS), FLOATS), residual, norm)
    KERNELS.mean_squares(x, 1536, 1, FLOATS)
    KERNELS.norm_by_means(x, 1536, FLOATS, norm)
    KERNELS.soft_cap(x, 30.0)
    usage = o.ExpertUses(FLOATS, FLOATS, LONGS)
    KERNELS.route_softmax(x, True, routing(2), usage)
    KERNELS.route_sigmoid(x.float(), o.SigmoidRule(FLOATS, 8, 4, True, 2.5), routing(2), usage)
    KERNELS.combine(o.Mixture(x, x, x), routing(2), placement, residual, norm, LONGS)
    cache = o.CacheTables(INTS, FLOATS, LONGS, INTS, LONGS, FLOATS, INTS, 36864, 3, 7, EXPERTS)
    KERNELS.plan_misses(INTS, 0, cache, None, 0, o.MissPlan(placement, LONGS, LONGS), LONGS)
    KERNELS.copy_pages(INTS, INTS, INTS, 256)
    KERNELS.fetch_pages(INTS, INTS, LONGS, 256, LONGS)
    shape = {"hidden": HIDDEN, "num_experts": EXPERTS, "top_k": TOP_K, "max_tokens": 2, "dtype": dtype}
    mailbox = Mailbox(torch.empty(Mailbox.nbytes(**shape), dtype=torch.uint8), **shape)
    work = o.CpuWork(x, routing(2).ids, 0)
    KERNELS.post_to_cpu(work, INTS, LONGS, mailbox, LONGS)
    KERNELS.plan_misses(INTS, 0, cache, None, 0, o.MissPlan(placement, LONGS, LONGS), LONGS, (work, mailbox))
    KERNELS.await_cpu(mailbox, 1.0, LONGS)
    KERNELS.ask_for_homes(INTS, 0, cache, o.DiskMailbox(INTS, INTS, INTS, LONGS, INTS), 1.0, LONGS)


def compile_all(capability):
    compiled, run = [], JITFunction.run

    def compile_only(self, *arguments, **options):
        compiled.append(kernel := run(self, *arguments, **options | {"warmup": True}))
        waits = "griddepcontrol.wait" in kernel.asm["ptx"]
        assert kernel.metadata.launch_pdl == waits, f"{kernel.name} must wait if and only if it is overlapped"

    card = mock.Mock(
        get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", capability, 32)
    )
    triton.runtime.driver.set_active(card)
    for module in (chunk_fwd, chunk_intra):
        module.SOLVE_TRIL_DOT_PRECISION = tl.constexpr("tf32")  # as fla sets it when it finds a card
    with mock.patch.object(JITFunction, "run", compile_only):
        launch_gpt_oss_attention(torch.bfloat16)
        if capability == 89:  # it has sm_86's limits and code, but for reading FP8 pages
            return compiled
        launch_the_rest(torch.bfloat16)
        launch_dense(torch.bfloat16)
        launch_gemma_attention(torch.bfloat16)
        launch_recurrent(torch.bfloat16)
        launch_flash_next(torch.bfloat16)
        launch_latents(torch.bfloat16)
        launch_glm5(torch.bfloat16)
        launch_deepseek_v4(torch.bfloat16)
        launch_quantised(torch.bfloat16)
        for dtype in (torch.bfloat16, torch.float32):  # float16 has bfloat16's tiles
            launch_tiled(dtype)
    return compiled


if __name__ == "__main__":
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in compile_all(int(sys.argv[1]))]))
