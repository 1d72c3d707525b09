"""From paths and Hub names to records."""
