"""The shipped callbacks. They use only the public members of `Trainer`, and import heavy libraries late."""
