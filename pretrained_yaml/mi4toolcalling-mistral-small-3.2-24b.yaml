# Figures are the model card's. `k` (0 for ReLU) serves files that carry no `args`.
mi4toolcalling-mistral-small-3.2-24b:
  repo_id: XijieGong/MI4ToolCalling
  model: mistralai/Mistral-Small-3.2-24B-Instruct-2506
  conversion_func: sae_lens_transcoders
  config_overrides:
    model_type: mistral
    prepend_bos: true
    dataset_path: EleutherAI/SmolLM2-135M-10B
  saes:
  - id: blocks.22.mlp
    path: mistral-small-3.2-24b/transcoder_layer22.pt
    k: 150
    variance_explained: 0.5944
    l0: 150.0
  - id: blocks.23.mlp
    path: mistral-small-3.2-24b/transcoder_layer23.pt
    k: 150
    variance_explained: 0.6334
    l0: 149.9
  - id: blocks.24.mlp
    path: mistral-small-3.2-24b/transcoder_layer24.pt
    k: 150
    variance_explained: 0.6531
    l0: 149.9
  - id: blocks.25.mlp
    path: mistral-small-3.2-24b/transcoder_layer25.pt
    k: 150
    variance_explained: 0.6514
    l0: 149.8
