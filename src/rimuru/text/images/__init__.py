"""Images in prompts: fetching and decoding them, and giving each its tokens."""
