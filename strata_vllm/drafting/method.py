"""Strata's speculative method: vLLM's MTP, with a speculator of its own."""

from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig

METHOD = "strata_mtp"


class DraftMethod(MTPSpeculatorConfig):
    speculator_class = "strata_vllm.drafting.guesses.GuessingSpeculator"

    @classmethod
    def adapt_draft_model_config(cls, spec: SpeculativeConfig) -> None:
        """A model whose draft lies in another file counts no MTP layers of its own."""
        draft = spec.draft_model_config
        draft.hf_config.n_predict = draft.hf_text_config.mtp_num_hidden_layers = 1
        spec.target_model_config.hf_text_config.mtp_num_hidden_layers = 1  # the draft's classes read this one
        spec.update_arch_()


def is_in_use(spec: SpeculativeConfig | None) -> bool:
    return spec is not None and spec.custom_method == METHOD
