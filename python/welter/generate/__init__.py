"""Generating text: `welter.torch.generate`, and the commands `generate` and `chat`."""
