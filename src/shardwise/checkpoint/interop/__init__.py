"""Other tools' files, in and out: Hugging Face folders, safetensors, DCP and OLMo's checkpoints."""
