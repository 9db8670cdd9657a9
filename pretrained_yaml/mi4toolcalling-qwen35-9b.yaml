# Figures are the model card's. `k` (0 for ReLU) serves files that carry no `args`.
mi4toolcalling-qwen35-9b:
  repo_id: XijieGong/MI4ToolCalling
  model: Qwen/Qwen3.5-9B
  conversion_func: sae_lens_transcoders
  config_overrides:
    model_type: qwen3_5_text
    prepend_bos: false
    dataset_path: EleutherAI/SmolLM2-135M-10B
  saes:
  - id: blocks.25.mlp
    path: qwen35-9b/transcoder_layer25.pt
    k: 0
    variance_explained: 0.4285
    l0: 75.8
  - id: blocks.26.mlp
    path: qwen35-9b/transcoder_layer26.pt
    k: 0
    variance_explained: 0.6852
    l0: 137.5
  - id: blocks.27.mlp
    path: qwen35-9b/transcoder_layer27.pt
    k: 0
    variance_explained: 0.6393
    l0: 138.5
  - id: blocks.28.mlp
    path: qwen35-9b/transcoder_layer28.pt
    k: 0
    variance_explained: 0.6204
    l0: 165.0
  - id: blocks.29.mlp
    path: qwen35-9b/transcoder_layer29.pt
    k: 250
  - id: blocks.30.mlp
    path: qwen35-9b/transcoder_layer30.pt
    k: 250
