"""The shipped callbacks, one a file. The launcher builds them too, so they import heavy libraries late."""
