"""What a curious cloud could read, measured on the edge by playing its part."""
