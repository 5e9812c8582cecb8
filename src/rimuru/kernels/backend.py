"""The set of kernels that an engine runs on."""

from importlib import import_module
from typing import Literal

from rimuru.kernels.reference import (
    activations,
    attention,
    compressed_attention,
    compressor,
    conv,
    dense,
    disk,
    expanded_attention,
    gated_keys,
    gates,
    grouped,
    heads,
    indexer,
    joint_norm,
    latent_attention,
    latents,
    mailbox,
    misses,
    moe,
    ngrams,
    nucleus,
    pages,
    pair_rope,
    quantised,
    recurrent,
    residual,
    rings,
    rope,
    routing,
    rows,
    sandwich,
    sinkhorn,
    sparse_attention,
    streams,
    top_k,
    window,
)


class Kernels:
    """The references, which give each kernel its signature and meaning. A back end puts its own over them."""

    embed = staticmethod(residual.embed)
    add_norm = staticmethod(residual.add_norm)
    branch_norms = staticmethod(sandwich.branch_norms)
    add_normed = staticmethod(sandwich.add_normed)
    mean_squares = staticmethod(joint_norm.mean_squares)
    norm_by_means = staticmethod(joint_norm.norm_by_means)
    rope_and_store = staticmethod(rope.rope_and_store)
    rope = staticmethod(rope.rope)
    attend = staticmethod(attention.attend)
    attend_in_window = staticmethod(window.attend_in_window)
    fill_window = staticmethod(window.fill_window)
    pool_keys = staticmethod(indexer.pool_keys)
    pool_gated_keys = staticmethod(gated_keys.pool_gated_keys)
    select_entries = staticmethod(indexer.select_entries)
    attend_selected = staticmethod(sparse_attention.attend_selected)
    store_latents = staticmethod(latents.store_latents)
    gather_latents = staticmethod(latents.gather_latents)
    attend_latents = staticmethod(latent_attention.attend_latents)
    multiply_heads = staticmethod(heads.multiply_heads)
    attend_expanded = staticmethod(expanded_attention.attend_expanded)
    norm_and_rotate = staticmethod(pair_rope.norm_and_rotate)
    remember = staticmethod(rings.remember)
    compress = staticmethod(compressor.compress)
    attend_compressed = staticmethod(compressed_attention.attend_compressed)
    write_streams = staticmethod(streams.write_streams)
    read_streams = staticmethod(streams.read_streams)
    mix_streams = staticmethod(sinkhorn.mix_streams)
    hash_ngrams = staticmethod(ngrams.hash_ngrams)
    gate_ngrams = staticmethod(ngrams.gate_ngrams)
    convolve_ngrams = staticmethod(ngrams.convolve_ngrams)
    request_rows = staticmethod(rows.request_rows)
    await_rows = staticmethod(rows.await_rows)
    take_rows = staticmethod(rows.take_rows)
    linear = staticmethod(dense.linear)
    quantised_linear = staticmethod(quantised.quantised_linear)
    grouped_linear = staticmethod(grouped.grouped_linear)
    quantised_rows = staticmethod(quantised.quantised_rows)
    sigmoid_gate = staticmethod(gates.sigmoid_gate)
    activate = staticmethod(activations.activate)
    soft_cap = staticmethod(gates.soft_cap)
    convolve = staticmethod(conv.convolve)
    recur = staticmethod(recurrent.recur)
    gate_and_norm = staticmethod(recurrent.gate_and_norm)
    route_softmax = staticmethod(routing.route_softmax)
    route_sigmoid = staticmethod(routing.route_sigmoid)
    score_listed = staticmethod(routing.score_listed)
    expert_mlp = staticmethod(moe.expert_mlp)
    combine = staticmethod(moe.combine)
    top_k = staticmethod(top_k.top_k)
    draw_from_nucleus = staticmethod(nucleus.draw_from_nucleus)
    plan_misses = staticmethod(misses.plan_misses)
    copy_pages = staticmethod(pages.copy_pages)
    fetch_pages = staticmethod(pages.fetch_pages)
    post_to_cpu = staticmethod(mailbox.post_to_cpu)
    await_cpu = staticmethod(mailbox.await_cpu)
    ask_for_homes = staticmethod(disk.ask_for_homes)


def load_kernels(package: Literal["gpu", "reference"]) -> Kernels:
    """A kernel has its reference's name and file name. Only the GPU's import Triton."""
    kernels = Kernels()
    for name, reference in vars(Kernels).items():
        if isinstance(reference, staticmethod):
            module = import_module(reference.__module__.replace(".reference.", f".{package}."))
            setattr(kernels, name, getattr(module, name))
    return kernels
