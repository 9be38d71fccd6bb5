"""Reading and writing models in the safetensors format, as Hugging Face lays them out."""
