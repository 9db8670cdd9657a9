# Figures are the model card's. `k` (0 for ReLU) serves files that carry no `args`.
mi4toolcalling-granite-3.3-8b-instruct:
  repo_id: XijieGong/MI4ToolCalling
  model: ibm-granite/granite-3.3-8b-instruct
  conversion_func: sae_lens_transcoders
  config_overrides:
    model_type: granite
    prepend_bos: false
    dataset_path: EleutherAI/SmolLM2-135M-10B
  saes:
  - id: blocks.29.mlp
    path: granite-3.3-8b-instruct/transcoder_layer29.pt
    k: 250
    variance_explained: 0.4691
    l0: 250.0
  - id: blocks.30.mlp
    path: granite-3.3-8b-instruct/transcoder_layer30.pt
    k: 250
    variance_explained: 0.4826
    l0: 250.0
  - id: blocks.31.mlp
    path: granite-3.3-8b-instruct/transcoder_layer31.pt
    k: 250
    variance_explained: 0.6568
    l0: 250.0
  - id: blocks.32.mlp
    path: granite-3.3-8b-instruct/transcoder_layer32.pt
    k: 250
    variance_explained: 0.6816
    l0: 250.0
  - id: blocks.33.mlp
    path: granite-3.3-8b-instruct/transcoder_layer33.pt
    k: 250
    variance_explained: 0.7308
    l0: 250.0
  - id: blocks.34.mlp
    path: granite-3.3-8b-instruct/transcoder_layer34.pt
    k: 250
    variance_explained: 0.7664
    l0: 250.0
  - id: blocks.35.mlp
    path: granite-3.3-8b-instruct/transcoder_layer35.pt
    k: 250
