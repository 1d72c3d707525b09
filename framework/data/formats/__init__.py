"""From records to conversations and texts."""
