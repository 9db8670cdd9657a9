# Figures are the model card's. `k` (0 for ReLU) serves files that carry no `args`.
mi4toolcalling-qwen35-4b:
  repo_id: XijieGong/MI4ToolCalling
  model: Qwen/Qwen3.5-4B
  conversion_func: sae_lens_transcoders
  config_overrides:
    model_type: qwen3_5_text
    prepend_bos: false
    dataset_path: EleutherAI/SmolLM2-135M-10B
  saes:
  - id: blocks.28.mlp
    path: qwen35-4b/transcoder_layer28.pt
    k: 250
    variance_explained: 0.7022
    l0: 250.0
  - id: blocks.29.mlp
    path: qwen35-4b/transcoder_layer29.pt
    k: 250
    variance_explained: 0.7520
    l0: 250.0
  - id: blocks.30.mlp
    path: qwen35-4b/transcoder_layer30.pt
    k: 250
    variance_explained: 0.7765
    l0: 250.0
  - id: blocks.31.mlp
    path: qwen35-4b/transcoder_layer31.pt
    k: 250
    variance_explained: 0.8922
    l0: 250.0
