"""The leakage audit: measures on the edge how much text a curious cloud could recover from what crosses the link."""
