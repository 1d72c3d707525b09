"""From conversations and texts to tokens and loss masks."""
