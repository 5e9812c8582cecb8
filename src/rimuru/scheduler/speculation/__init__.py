"""Which drafts a step verifies. Plain numbers only."""
