"""A CPU worker for `--worker-cls` with Flash-Next's hyper-connections in torch.

They keep no state between tokens, and interpreting them takes most of the time that a prompt's token takes.
"""

import torch
from vllm.models.qwen4_exp.nvidia import hyperconnection

from strata_vllm.engine.worker import StrataWorker


def _by_stream(values, count):
    return values.float().unflatten(1, (count, -1))


def _norm(values, weight, eps, count):
    streams = _by_stream(values, count)
    normed = torch.nn.functional.rms_norm(streams, streams.shape[-1:], eps=eps)
    return (normed * (1 + weight.float().view(-1, streams.shape[-1]))).flatten(1).to(values.dtype)


def _combine(residual, branch, logits, count):
    if isinstance(branch, hyperconnection.GatedSharedMoEOutput):
        branch = branch.routed.float() + branch.shared_gate.float().sigmoid() * branch.shared.float()
    shares = 1 if logits is None else 2 * (logits.float() / count).sigmoid()[..., None]
    return (_by_stream(residual, count) + shares * branch.float()[:, None]).flatten(1).to(residual.dtype)


def _combine_and_norm(residual, branch, logits, weight, eps, count):
    combined = _combine(residual, branch, logits, count)
    return combined, _norm(combined, weight, eps, count)


def _mix(values, gate, count):
    return (_by_stream(values, count) * _by_stream(gate, count).sigmoid()).mean(1).to(values.dtype)


def _silu(values, count):
    return torch.nn.functional.silu(values.float() / count).to(values.dtype)


class QuickWorker(StrataWorker):
    def load_model(self, **kwargs):
        hyperconnection.grouped_gemma_rmsnorm, hyperconnection.hc_combine = _norm, _combine
        hyperconnection.hc_combine_norm, hyperconnection.hc_gate_mix = _combine_and_norm, _mix
        hyperconnection.hc_silu = _silu
        super().load_model(**kwargs)
