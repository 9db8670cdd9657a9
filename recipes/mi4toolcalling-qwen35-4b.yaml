# Transcoders like the release's. Add --domain_dataset_path, with your tool conversations.
# "card" marks a value from the release's model card, and "ours" one that we chose.

model_name: Qwen/Qwen3.5-4B  # card
layers: [28, 29, 30, 31]  # card
architecture: topk_transcoder  # card
k: 250  # card
d_sae: 102400  # ours: 40 a channel; the card gives 102,400 to 204,800 for the whole release

init: data  # ours; it includes the card's calibration of the biases, which alone is `biases`
calibration_tokens: 262144  # ours

dataset_path: EleutherAI/SmolLM2-135M-10B  # ours: the corpus on which the card reports
domain_fraction: 0.01  # card: it advises 0.0005 to 0.01, and we take the most

# All ours. The card gives no loss, learning rate or length.
training_tokens: 200000000
train_batch_size_tokens: 8192
context_size: 512
n_sequences_in_buffer: 256
store_batch_size_prompts: 8
device: cuda
autocast: true
checkpoint_every_minutes: 60
