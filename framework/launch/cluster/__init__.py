"""Where the ranks run, and how they find each other."""
