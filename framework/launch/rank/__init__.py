"""What runs in a rank's process, around its worker."""
