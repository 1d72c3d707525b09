"""Shows results to people: tables, pictures, the report page and W&B."""
