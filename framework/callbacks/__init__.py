"""The shipped callbacks, one a file. They use the public `Trainer` alone, and import heavy libraries late."""
