"""Access to the machine: devices, the disk, the terminal, and differences between versions of torch."""
