"""What the LoRA example sends, holds and stores."""
