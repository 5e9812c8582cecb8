"""Reading safetensors checkpoints as the transformers library lays them out."""
