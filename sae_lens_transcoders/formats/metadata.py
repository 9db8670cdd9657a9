"""The SAELens config of a transcoder of ours."""

from typing import Any

from sae_lens import Transcoder
from sae_lens.saes.sae import SAEMetadata

from sae_lens_transcoders.models.hook_names import bridge_hooks

FORMAT_KEY = "sae_lens_transcoders_format"
FORMAT_VERSION = 1


def site_metadata(layer: int, model_type: str | None = None, **more: Any) -> dict[str, Any]:
    hook_name, hook_name_out = bridge_hooks(layer, model_type)
    return SAEMetadata(
        hook_name=hook_name,
        hook_name_out=hook_name_out,
        model_type=model_type,
        model_class_name="TransformerBridge",
        **more,
        **{FORMAT_KEY: FORMAT_VERSION},
    ).to_dict()


def is_ours(sae: Any) -> bool:
    return isinstance(sae, Transcoder) and FORMAT_KEY in sae.cfg.metadata


def config_dict(architecture: str, d_model: int, d_sae: int, **more: Any) -> dict[str, Any]:
    widths = {"d_in": d_model, "d_sae": d_sae, "d_out": d_model}
    return {"architecture": architecture, **widths, "apply_b_dec_to_input": False, **more}
