"""The set of kernels that an engine runs on."""

from importlib import import_module
from typing import Literal

from rimuru.kernels.reference import (
    attention,
    conv,
    disk,
    gates,
    indexer,
    joint_norm,
    mailbox,
    misses,
    moe,
    ngrams,
    pages,
    quantised,
    recurrent,
    residual,
    rope,
    routing,
    rows,
    sandwich,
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
    pool_keys = staticmethod(indexer.pool_keys)
    select_entries = staticmethod(indexer.select_entries)
    attend_selected = staticmethod(sparse_attention.attend_selected)
    write_streams = staticmethod(streams.write_streams)
    read_streams = staticmethod(streams.read_streams)
    hash_ngrams = staticmethod(ngrams.hash_ngrams)
    gate_ngrams = staticmethod(ngrams.gate_ngrams)
    convolve_ngrams = staticmethod(ngrams.convolve_ngrams)
    request_rows = staticmethod(rows.request_rows)
    await_rows = staticmethod(rows.await_rows)
    take_rows = staticmethod(rows.take_rows)
    quantised_linear = staticmethod(quantised.quantised_linear)
    quantised_rows = staticmethod(quantised.quantised_rows)
    sigmoid_gate = staticmethod(gates.sigmoid_gate)
    swiglu = staticmethod(gates.swiglu)
    geglu = staticmethod(gates.geglu)
    soft_cap = staticmethod(gates.soft_cap)
    convolve = staticmethod(conv.convolve)
    recur = staticmethod(recurrent.recur)
    gate_and_norm = staticmethod(recurrent.gate_and_norm)
    route_softmax = staticmethod(routing.route_softmax)
    route_sigmoid = staticmethod(routing.route_sigmoid)
    expert_mlp = staticmethod(moe.expert_mlp)
    combine = staticmethod(moe.combine)
    top_k = staticmethod(top_k.top_k)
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
